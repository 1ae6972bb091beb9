"""Make a Linux process behave as one on Windows does, as far as wan-sp and torchrun can tell.

`sitecustomize` installs it where SIMULATE holds "windows". The standard library and other libraries still
see Linux. More words there: "gpus" adds those of `inert_gpus.py`, "no-distributed" takes that out of torch,
and "comfyui" has ComfyUI hide GPUs as it starts, and its workers compute on the CPU in place of theirs.
"""

import codecs
import contextlib
import ctypes
import errno
import glob
import mmap
import os
import runpy
import signal
import subprocess
import sys
import types
from pathlib import Path

inert_gpus = types.SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("inert_gpus.py"))))

TOLD = (
    "wan_sp",
    "torch.distributed.rendezvous",
    "torch.distributed.elastic.multiprocessing.api",
    "torch.distributed.elastic.multiprocessing.subprocess_handler",
    "torch.distributed.elastic.timer",
)
POSIX_ONLY = {
    os: "chown fork getpgid getuid killpg mkfifo register_at_fork sched_getaffinity setsid sysconf uname",
    signal: "SIGALRM SIGBUS SIGCHLD SIGCONT SIGHUP SIGKILL SIGPIPE SIGQUIT SIGSTOP SIGTSTP SIGUSR1",
    mmap: "MADV_DONTNEED MAP_PRIVATE MAP_SHARED PROT_READ PROT_WRITE",
}
CTRL_C_EVENT = types.SimpleNamespace(name="CTRL_C_EVENT")
NEW_PROCESS_GROUP = 0x200


def _is_told():
    """Whether the code that has called our caller is to see Windows."""
    scope = sys._getframe(2).f_globals
    return scope.get("__name__", "").startswith(TOLD) or scope.get("__file__", "").endswith(
        ("pool/boot.py", "cli/rank.py", "sp_backend/list_gpus.py")
    )


class _Platform(str):
    __hash__ = str.__hash__

    def __eq__(self, other):
        return str.__eq__("win32" if _is_told() else "linux", other)

    def __ne__(self, other):
        return str.__ne__("win32" if _is_told() else "linux", other)


def _hide(module, names):
    def hidden(name):
        def get(module):
            if _is_told():
                raise AttributeError(name)
            return vars(module)[name]

        return property(get, lambda module, value: vars(module).update({name: value}))

    # A module's own lookup would fall back on its dict, so the class must hold the names.
    module.__class__ = type("module", (types.ModuleType,), {name: hidden(name) for name in names.split()})


class _Popen(subprocess.Popen):
    def __init__(self, *args, creationflags=0, **options):
        assert not (_is_told() and options.keys() & {"pass_fds", "preexec_fn", "start_new_session"})
        super().__init__(*args, start_new_session=creationflags == NEW_PROCESS_GROUP, **options)

    def send_signal(self, number):
        if number is CTRL_C_EVENT:  # It reaches the whole console, the sender included.
            os.kill(self.pid, signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        elif number == signal.SIGTERM:
            self.kill()
        else:
            raise ValueError(f"Unsupported signal: {number}")

    def kill(self):
        super().send_signal(signal.SIGKILL)

    def _handle_exitstatus(self, status, **_):
        """A crash gives an NTSTATUS, and TerminateProcess gives 1."""
        code = os.waitstatus_to_exitcode(status)
        self.returncode = 0xC0000005 if code == -signal.SIGSEGV else 1 if code < 0 else code


class Mapping(mmap.mmap):
    """With a `tagname`, a section that lasts while some process maps it. One that has gone is made anew."""

    def __new__(cls, fileno, length, *args, tagname=None, **options):
        if tagname is None:
            return super().__new__(cls, fileno, length, *args, **options)
        assert fileno == -1
        import psutil  # An embedded Python has no site-packages yet when this file is run.

        siblings = [parent := psutil.Process().parent(), *parent.children()]
        links = (x for each in siblings for x in glob.glob(f"/proc/{each.pid}/fd/*"))  # noqa: PTH207
        held = None
        for link in links:
            with contextlib.suppress(OSError):  # It has just been closed.
                if held is None and f"memfd:{tagname}" in os.readlink(link):  # noqa: PTH115
                    held = os.open(link, os.O_RDWR)
        with os.fdopen(held or ctypes.CDLL(None).memfd_create(tagname.encode(), 1), "r+b") as file:
            file.truncate(length)
            return super().__new__(cls, file.fileno(), length)


def _is_in_use(path):
    """Whether a process has this file, or one in this folder, open or mapped."""
    for pid in filter(str.isdecimal, os.listdir("/proc")):  # noqa: PTH208
        used = []
        with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as environment:  # noqa: PTH123
            if f"SIMULATED_DISK={os.environ['SIMULATED_DISK']}".encode() not in environment.read():
                continue
            with open(f"/proc/{pid}/maps") as maps:  # noqa: PTH123
                used += [line.split(maxsplit=5)[-1].rstrip("\n") for line in maps]
            used += [os.path.realpath(x.path) for x in os.scandir(f"/proc/{pid}/fd") if x.is_file()]
        if any(file == path or file.startswith(f"{path}/") for file in used):
            return True
    return False


def _keep_files_in_use(event, args):
    if event in ("os.remove", "os.rename"):
        count = len(args) // 2
        for name, folder in zip(args[:count], args[count:], strict=True):
            path = os.path.realpath(name if folder == -1 else f"/proc/self/fd/{folder}/{name}")
            is_checked = path.startswith(os.environ["SIMULATED_DISK"]) and not path.endswith(".lock")
            if is_checked and _is_in_use(path):
                raise PermissionError(errno.EACCES, "The file is being used by another process", path)


def _limit_distributed():
    """There is no NCCL, no libuv store before 2.16, and a file store opens files by their ANSI names."""
    dist = sys.modules["torch.distributed"]
    if not dist.is_available():
        return
    tcp_store, file_store = dist.TCPStore.__init__, dist.FileStore.__init__

    def without_libuv(self, *args, use_libuv=True, **options):
        if use_libuv:
            raise dist.DistStoreError("use_libuv was requested but PyTorch was built without libuv support")
        tcp_store(self, *args, use_libuv=False, **options)

    def by_ansi_name(self, path, *args):
        path = (path if isinstance(path, bytes) else path.encode()).decode("mbcs")
        os.stat(path.rpartition("/")[0])  # noqa: PTH116 - torch would try again for minutes
        file_store(self, path, *args)

    dist.is_nccl_available, dist.FileStore.__init__ = lambda: False, by_ansi_name
    if sys.modules["torch"].__version__ < "2.16.dev0":
        dist.TCPStore.__init__ = without_libuv


def _name_pipes():
    """A named pipe is no file, so its name does not depend on the temporary folder."""
    connection = sys.modules["multiprocessing.connection"]
    connection.arbitrary_address = lambda family: f"\0pyc-{os.urandom(8).hex()}"


def _remove_distributed():
    for name in ("_c10d_init", "_rpc_init", "_dist_autograd_init", "_faulty_agent_init"):
        vars(sys.modules["torch._C"]).pop(name, None)


def _hide_dtensor():
    """This build's C++ imports DTensor at its first tensor subclass, and keeps it. The other's does not."""
    torch = sys.modules["torch"]

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *args):
            return 0

    sys.modules["torch.distributed.tensor"] = types.SimpleNamespace(DTensor=type("DTensor", (), {}))
    torch.Tensor._make_wrapper_subclass(Subclass, (1,)).item()
    del sys.modules["torch.distributed.tensor"]


def _start_comfyui_as_on_windows(after_import):
    """Have ComfyUI's main.py, and no other part of it, decide as it does on Windows with three GPUs."""
    main = Path(os.environ["COMFYUI_DIR"], "main.py")
    if sys.orig_argv[1:2] != [str(main)]:
        return
    type(os).name = property(lambda _: "nt" if sys._getframe(1).f_code.co_filename == str(main) else "posix")

    def list_adapters():
        sys.modules["cuda_malloc"].get_gpu_names = lambda: list(inert_gpus.NAMES.values())

    def hide_gpus():
        args = sys.modules["comfy.cli_args"].args
        if args.cuda_device is None and args.default_device is None:
            os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")

    after_import("cuda_malloc", list_adapters)
    if "--cuda-device all" not in main.read_text():  # Before 0.33 it hides none, so that is done for it.
        after_import("comfy.cli_args", hide_gpus)


def install(words, after_import):
    sys.platform = _Platform(sys.platform)
    for module, names in POSIX_ONLY.items():
        _hide(module, names)
    signal.CTRL_C_EVENT, subprocess.CREATE_NEW_PROCESS_GROUP = CTRL_C_EVENT, NEW_PROCESS_GROUP
    sys.modules["nt"] = types.ModuleType("nt")
    sys.modules["nt"].environ = dict(os.environ)  # There, `os.environ` is a copy of it.
    subprocess.Popen, mmap.mmap = _Popen, Mapping
    codecs.register(lambda name: codecs.lookup("cp1252") if name == "mbcs" else None)
    if "SIMULATED_DISK" in os.environ:
        sys.addaudithook(_keep_files_in_use)
    after_import("multiprocessing.connection", _name_pipes)
    after_import("torch.distributed", _limit_distributed)
    if "no-distributed" in words:
        after_import("torch._C", _remove_distributed)
        after_import("torch", _hide_dtensor)
    if "gpus" in words:
        after_import("torch", inert_gpus.add_to_torch)
        inert_gpus.add_driver()
    if "comfyui" in words:
        _start_comfyui_as_on_windows(after_import)
        after_import("wan_sp.sp_backend.pool.serialization", inert_gpus.compute_on_the_cpu)
