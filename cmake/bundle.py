"""Copies the libraries that a plain system lacks into a wheel's folders, with their licences.

auditwheel also copies libraries, but it turns the command into a Python script, and a plain
`pip wheel` does not run it.
"""

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path

# These are not bundled. Python itself needs them, and OpenSSL's security fixes and settings should
# come from the system.
SYSTEM = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|z|ssl|crypto))\.so")
# The Debian packages of the headers whose code is compiled in.
HEADERS = (
    "libcli11-dev",
    "libtomlplusplus-dev",
    "libucx-dev",
    "libxxhash-dev",
    "nlohmann-json3-dev",
)
FOLDER = "libs"
LATER_PYTHONS = 10


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def libraries_of(binary: Path) -> dict[str, Path]:
    """Returns the libraries to bundle for a binary, by soname, including indirect dependencies."""
    found = re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", output_of("ldd", binary), re.M)
    if missing := [name for name, path in found if path == "not found"]:
        sys.exit(f"{binary.name} needs {', '.join(missing)}; add their folder to LD_LIBRARY_PATH")
    return {name: Path(path) for name, path in found if not SYSTEM.match(Path(name).name)}


def private_name(soname: str) -> str:
    """Renames a bundled copy, so that the loader does not give it to other code in the process."""
    return soname.replace(".so", "-tiffin.so", 1)


def relink(patchelf: str, binary: Path, bundled: dict[str, Path], folders: list[str]) -> None:
    for name in output_of(patchelf, "--print-needed", binary).split():
        if name in bundled:
            output_of(patchelf, "--replace-needed", name, private_name(name), binary)
    path = [f"$ORIGIN/{each}" for each in folders] + [output_of(patchelf, "--print-rpath", binary)]
    output_of(patchelf, "--set-rpath", ":".join(filter(None, path)), binary)


def library_folders_from_command() -> list[str]:
    """Returns where pip may put the libraries, relative to the command.

    This covers a virtual environment, ~/.local, Debian's /usr/local and `pip --target`.
    """
    minor, suffix = sys.version_info.minor, "t" if "t" in sys.abiflags else ""
    # A wheel with the stable ABI is also installed for later versions.
    count = LATER_PYTHONS + 1 if minor >= 12 and not suffix else 1
    sites = ["."]
    for python in (f"python3.{each}{suffix}" for each in range(minor, minor + count)):
        sites += [f"{lib}/{python}/site-packages" for lib in ("lib", "lib64")]
        sites.append(f"lib/{python}/dist-packages")
    return [f"../{site}/tiffin/{FOLDER}" for site in sites]


def query_dpkg(*arguments: str) -> str:
    if shutil.which("dpkg-query") is None:
        return ""
    return subprocess.run(["dpkg-query", *arguments], capture_output=True, text=True).stdout


def package_of(library: Path) -> str:
    # dpkg may list the library under its path from before /lib and /usr/lib were merged.
    path = str(library.resolve())
    return query_dpkg("--search", path, path.removeprefix("/usr")).partition(":")[0]


def copy_licence(package: str, folder: Path) -> str | None:
    """Copies a Debian package's licence. Returns its line for the README, or None if not found."""
    notice = Path("/usr/share/doc", package, "copyright")
    if not package or not notice.exists():
        return None
    shutil.copyfile(notice, folder / f"{package}.txt")
    # Debian's notices leave out the texts of the common licences.
    for name in re.findall(rb"common-licenses/([\w.+-]*\w)", notice.read_bytes()):
        if (text := Path("/usr/share/common-licenses", name.decode())).exists():
            shutil.copyfile(text, folder / text.name)
    form = "--showformat=${source:Package}=${source:Version}\n"
    return f"{package}.txt; apt-get source {query_dpkg('--show', form, package).split()[0]}"


def write_licences(libraries: dict[str, Path], wheel_package: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    packages = {private_name(name): package_of(path) for name, path in libraries.items()}
    packages |= {f"the headers of {name}": name for name in HEADERS}
    notices = {part: copy_licence(package, folder) for part, package in packages.items()}
    for file in importlib.metadata.files("nanobind") or ():
        if file.name == "robin_map.h":  # Its licence is only in its first comment.
            part, text = "robin_map", file.read_text().partition("*/")[0] + "*/\n"
        elif file.name == "LICENSE" and "robin_map" not in file.parts:
            part, text = "nanobind", file.read_text()
        else:
            continue
        (folder / f"{part}.txt").write_text(text)
        notices[part] = f"{part}.txt; in nanobind's package on PyPI"
    if unknown := [part for part, notice in notices.items() if notice is None]:
        print(f"Add the licences of {', '.join(unknown)} before you pass on this wheel.")
    lines = [
        f"{part}: {notice or 'its licence was not found'}\n"
        for part, notice in sorted(notices.items())
    ]
    (folder / "README").write_text(
        "The third-party code in this wheel, with its licences and sources. The libraries in\n"
        f"{wheel_package}/{FOLDER} differ from the system's only in their names and search paths,\n"
        f"and you may replace them. {wheel_package}/libtiffin_cuda.so, if present, contains\n"
        "NVIDIA's CUDA runtime, under the CUDA Toolkit's licence.\n\n" + "".join(lines)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patchelf", required=True)
    parser.add_argument("--command", type=Path)
    for name in ("--module", "--licences"):
        parser.add_argument(name, type=Path, required=True)
    options = parser.parse_args()

    libraries = libraries_of(options.module)
    if options.command:
        libraries |= libraries_of(options.command)
        relink(options.patchelf, options.command, libraries, library_folders_from_command())
    folder = options.module.parent / FOLDER
    folder.mkdir(exist_ok=True)
    for name, path in libraries.items():
        copy = folder / private_name(name)
        shutil.copyfile(path, copy)
        output_of(options.patchelf, "--set-soname", copy.name, copy)
        relink(options.patchelf, copy, libraries, ["."])
    relink(options.patchelf, options.module, libraries, [FOLDER])
    write_licences(libraries, options.module.parent.name, options.licences)


if __name__ == "__main__":
    main()
