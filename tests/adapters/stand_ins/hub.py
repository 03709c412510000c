"""`kernels`, with a Hub of three repositories. A local folder stands for the repository of its name."""

from types import SimpleNamespace

from tests.adapters.stand_ins import flash, sage
from tests.adapters.stand_ins.core import real

_REPOSITORIES = {
    "flash-attn2": (3, flash.FLASH_2["flash_attn.flash_attn_interface"]),
    "flash-attn3": (1, flash.FLASH_3["flash_attn_interface"]),
    "sage-attention": (2, {"sageattn": sage.SAGE_2["sageattention"]["sageattn"]}),
}


def _get_kernel(repo_id, revision, version):
    assert (revision is None) != (version is None), "exactly one of version and revision is required"
    published, functions = _REPOSITORIES[repo_id.removeprefix("kernels-community/")]
    if version != published:
        raise ValueError(f"Version {version} not found")
    return SimpleNamespace(**functions)


def _get_local_kernel(repo_path):
    if not (repo_path / "build").is_dir():
        raise FileNotFoundError(f"Cannot find a build variant for this system in {repo_path}")
    return SimpleNamespace(**_REPOSITORIES[repo_path.name][1])


KERNELS = {
    "kernels": {
        "get_kernel": real("kernels", "get_kernel", _get_kernel),
        "get_local_kernel": real("kernels", "get_local_kernel", _get_local_kernel),
    }
}
