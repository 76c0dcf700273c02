"""Runs a command in a virtual machine with two Soft-RoCE rails: `python machine.py COMMAND...`

The machine is Debian's kernel under QEMU's software emulation, with no network card. It sees this
host's files, read-only, and runs the command as root in the current directory. The exit status is
the command's, or 125 if the machine failed. No speed measured in it means anything.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

KERNEL = Path(__file__).parents[2] / "build" / "rdma-kernel"
RAILS = {"rxe0": ("rail0", "192.0.2.1/24"), "rxe1": ("rail1", "198.51.100.1/24")}
MODULES = ("virtio_pci", "9pnet_virtio", "9p", "crc32_generic", "ib_uverbs", "rdma_rxe", "dummy")
PACKAGES = "qemu-system-x86 busybox-static kmod iproute2 ibverbs-providers libibverbs-dev"
PASSED_ON = ("PATH", "PYTHONPATH", "CI", "LANG")
SECONDS = int(os.environ.get("MACHINE_SECONDS", "1200"))


def output(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def fetch_kernel():
    """Unpacks the image and its modules, in the order of loading. Installs nothing."""
    depends = output("apt-cache", "depends", "linux-image-amd64", text=True)
    package = re.search(r"Depends: (linux-image-\S+)", depends)[1]
    KERNEL.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=KERNEL.parent) as name:
        tree, kept = Path(name, "tree"), Path(name, "kept")
        output("apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", package, cwd=name)
        output("dpkg-deb", "-x", *Path(name).glob("*.deb"), tree)
        (modules,) = tree.glob("**/lib/modules/*")
        base, version = modules.parents[2], modules.name
        output("depmod", "-b", base, version)
        plan = output("modprobe", "-d", base, "-S", version, "-aD", *MODULES, text=True)
        kept.mkdir()
        for place, file in enumerate(dict.fromkeys(re.findall(r"insmod (\S+)", plan))):
            shutil.copy(file, kept / f"{place:02}-{Path(file).name}")
        shutil.copy(tree / "boot" / f"vmlinuz-{version}", kept / "image")
        kept.rename(KERNEL)


def scripts(command):
    """The machine's first program, and what that runs once the host's files are its root."""
    share = "-t 9p -o trans=virtio,msize=524288"
    init = f"""#!/busybox sh
        /busybox mkdir /bin /host /outcome && /busybox --install -s /bin && export PATH=/bin
        for module in /modules/*.ko*; do insmod $module; done
        mount {share},ro,cache=loose host /host && mount {share} outcome /outcome
        mount -t proc none /host/proc && mount -t sysfs none /host/sys
        mount -t devtmpfs none /host/dev && mkdir /host/dev/shm && mount -t tmpfs none /host/dev/shm
        hostname soft-roce && ulimit -l unlimited && stty -onlcr
        chroot /host /bin/sh -c "$(cat /job)" </host/dev/null 2>&1 | cat
        cp /host/dev/shm/status /outcome/
        poweroff -f
    """
    settings = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    settings |= {"TMPDIR": "/dev/shm", "HOME": "/dev/shm", "PYTHONDONTWRITEBYTECODE": "1"}
    lines = [
        "set -e",
        shlex.join(["export", *map("=".join, settings.items())]),
        "ip link set lo up",
    ]
    for device, (nic, address) in RAILS.items():
        lines += [
            f"ip link add {nic} mtu 9000 up type dummy && ip address add {address} dev {nic}",
            f"rdma link add {device} type rxe netdev {nic}",
        ]
    lines += [shlex.join(["cd", os.getcwd()]), "set +e", shlex.join(command)]
    return init, "\n".join([*lines, "echo $? >/dev/shm/status"])


def run(command):
    with tempfile.TemporaryDirectory() as name:
        disk, outcome = Path(name, "disk"), Path(name, "outcome")
        shutil.copytree(KERNEL, disk / "modules", ignore=shutil.ignore_patterns("image"))
        shutil.copy(shutil.which("busybox"), disk)
        for file, text in zip(("init", "job"), scripts(command), strict=True):
            (disk / file).write_text(text)
            (disk / file).chmod(0o755)
        files = "\n".join(str(file.relative_to(disk)) for file in sorted(disk.rglob("*")))
        archive = output("busybox", "cpio", "-o", "-H", "newc", input=files.encode(), cwd=disk)
        Path(name, "initrd").write_bytes(archive)
        outcome.mkdir()
        shared = "local,security_model=none,multidevs=remap"
        options = {
            "accel": "tcg,thread=multi",
            "cpu": "Nehalem",  # Later ones copy memory by instructions that are emulated slowly.
            "smp": "2",
            "m": "4G",
            "nic": "none",
            "display": "none",
            "serial": "stdio",
            "kernel": KERNEL / "image",
            "initrd": Path(name, "initrd"),
            "append": "console=ttyS0 loglevel=1 panic=-1 mitigations=off cryptomgr.notests",
        }
        qemu = ["qemu-system-x86_64", "-nodefaults", "-no-reboot"]
        qemu += [word for option, value in options.items() for word in (f"-{option}", value)]
        qemu += ["-virtfs", f"{shared},mount_tag=host,path=/,readonly=on"]
        qemu += ["-virtfs", f"{shared},mount_tag=outcome,path={outcome}"]
        subprocess.run(qemu, stdin=subprocess.DEVNULL, timeout=SECONDS, check=True)
        return int((outcome / "status").read_text())


if __name__ == "__main__":
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    try:
        if not KERNEL.exists():
            fetch_kernel()
        sys.exit(run(sys.argv[1:]))
    except (OSError, TypeError, subprocess.SubprocessError) as error:
        print(f"the machine failed: {error}\nIt needs Debian's {PACKAGES}", file=sys.stderr)
        sys.exit(125)
