import importlib.util
import os

if not importlib.util.find_spec("triton") or os.environ.get("TRITON_INTERPRET") == "1":
    collect_ignore_glob = ["*.py"]
