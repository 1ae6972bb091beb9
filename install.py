"""Install the requirements in one pip call. ComfyUI-Manager runs this after installing them line by line.

Taken alone, the line for diffusers brings a huggingface-hub that transformers 4 refuses, and ComfyUI
would not start. Resolved together, with torch and transformers held as they are, they agree.
"""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    held = [f"{name}=={importlib.metadata.version(name)}" for name in ("torch", "transformers")]
    installer = ["pip"] if importlib.util.find_spec("pip") else ["uv", "pip"]
    requirements = str(Path(__file__).with_name("requirements.txt"))
    sys.exit(subprocess.call([sys.executable, "-m", *installer, "install", *held, "-r", requirements]))
