"""`kernels`, with a small Hub. A local folder stands for the repository of its name."""

from types import SimpleNamespace

from tests.backends.stand_ins import flash, sage
from tests.backends.stand_ins.core import real

_SAGE = {"sageattn": sage.SAGE_2["sageattention"]["sageattn"]}
# Each has only one version, so that a stale pin fails.
REPOSITORIES = {
    "kernels-community/flash-attn2": (4, flash.FLASH_2["flash_attn.flash_attn_interface"]),
    "kernels-community/flash-attn3": (2, flash.FLASH_3["flash_attn_interface"]),
    # Like this old release, the fork can't be asked for the LSE.
    "kernels-community/vllm-flash-attn3": (1, flash.FLASH_3_OLD["flash_attn_interface"]),
    "kernels-community/sage-attention": (2, _SAGE),
    "SageAttention/sage-attention": (3, _SAGE),
}


def _get_kernel(repo_id, revision, version):
    assert (revision is None) != (version is None), "exactly one of version and revision is required"
    published, functions = REPOSITORIES[repo_id]
    if version != published and revision != f"v{published}":
        raise ValueError(f"Version {version} not found")
    return SimpleNamespace(**functions)


def _get_local_kernel(repo_path):
    if not (repo_path / "build").is_dir():
        raise FileNotFoundError(f"Cannot find a build variant for this system in {repo_path}")
    return SimpleNamespace(**REPOSITORIES[f"kernels-community/{repo_path.name}"][1])


KERNELS = {
    "kernels": {
        "get_kernel": real("kernels", "get_kernel", _get_kernel),
        "get_local_kernel": real("kernels", "get_local_kernel", _get_local_kernel),
    }
}
