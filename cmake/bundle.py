"""Copies the libraries that a plain system lacks into a wheel's folders, with their licences.

auditwheel would do the first, but it turns the command into a Python script, and leaves the wheel
of a plain `pip wheel` as it is.
"""

import argparse
import importlib.metadata
import re
import shutil
import subprocess
import sys
from pathlib import Path

# Every Python needs these already. OpenSSL's fixes and settings should be the system's, too.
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
    """By soname, with those that they need in turn."""
    found = re.findall(r"^\s*(\S+) => (.+?)(?: \(0x\w+\))?$", output_of("ldd", binary), re.M)
    if missing := [name for name, path in found if path == "not found"]:
        sys.exit(f"{binary.name} needs {', '.join(missing)}; add their folder to LD_LIBRARY_PATH")
    return {name: Path(path) for name, path in found if not SYSTEM.match(Path(name).name)}


def private_name(soname: str) -> str:
    """Under its own name, a copy would also be given to the rest of the process."""
    return soname.replace(".so", "-tiffin.so", 1)


def relink(patchelf: str, binary: Path, bundled: dict[str, Path], places: list[str]) -> None:
    for name in output_of(patchelf, "--print-needed", binary).split():
        if name in bundled:
            output_of(patchelf, "--replace-needed", name, private_name(name), binary)
    path = [f"$ORIGIN/{place}" for place in places] + [output_of(patchelf, "--print-rpath", binary)]
    output_of(patchelf, "--set-rpath", ":".join(filter(None, path)), binary)


def places_seen_from_command() -> list[str]:
    """In a virtual environment or ~/.local, in Debian's /usr/local, and after `pip --target`."""
    minor, suffix = sys.version_info.minor, "t" if "t" in sys.abiflags else ""
    # A wheel with the stable ABI is also installed for later versions.
    count = LATER_PYTHONS + 1 if minor >= 12 and not suffix else 1
    sites = ["."]
    for python in (f"python3.{each}{suffix}" for each in range(minor, minor + count)):
        sites += [f"{lib}/{python}/site-packages" for lib in ("lib", "lib64")]
        sites.append(f"lib/{python}/dist-packages")
    return [f"../{site}/tiffin/{FOLDER}" for site in sites]


def ask_dpkg(*words: str) -> str:
    if shutil.which("dpkg-query") is None:
        return ""
    return subprocess.run(["dpkg-query", *words], capture_output=True, text=True).stdout


def package_of(library: Path) -> str:
    # dpkg may know it by its path from before /lib and /usr/lib were merged.
    path = str(library.resolve())
    return ask_dpkg("--search", path, path.removeprefix("/usr")).partition(":")[0]


def copy_licence(package: str, folder: Path) -> str | None:
    """Returns where its source is, or None if this system does not say."""
    notice = Path("/usr/share/doc", package, "copyright")
    if not package or not notice.exists():
        return None
    shutil.copyfile(notice, folder / f"{package}.txt")
    # Debian's notices leave out the texts of the common licences.
    for name in re.findall(rb"common-licenses/([\w.+-]*\w)", notice.read_bytes()):
        if (text := Path("/usr/share/common-licenses", name.decode())).exists():
            shutil.copyfile(text, folder / text.name)
    form = "--showformat=${source:Package}=${source:Version}\n"
    return f"{package}.txt; apt-get source {ask_dpkg('--show', form, package).split()[0]}"


def write_licences(libraries: dict[str, Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    packages = {private_name(name): package_of(path) for name, path in libraries.items()}
    packages |= {f"the headers of {name}": name for name in HEADERS}
    rows = {part: copy_licence(package, folder) for part, package in packages.items()}
    for file in importlib.metadata.files("nanobind") or ():
        if file.name == "robin_map.h":  # Its licence is only in its first comment.
            part, text = "robin_map", file.read_text().partition("*/")[0] + "*/\n"
        elif file.name == "LICENSE" and "robin_map" not in file.parts:
            part, text = "nanobind", file.read_text()
        else:
            continue
        (folder / f"{part}.txt").write_text(text)
        rows[part] = f"{part}.txt; in nanobind's package on PyPI"
    if unknown := [part for part, row in rows.items() if row is None]:
        print(f"Add the licences of {', '.join(unknown)} before you pass on this wheel.")
    lines = [
        f"{part}: {row or 'its licence was not found'}\n" for part, row in sorted(rows.items())
    ]
    (folder / "README").write_text(
        f"What this wheel has of others, with its licence and source. Those in tiffin/{FOLDER}\n"
        "differ from the system's only in names and search paths, and you may replace them.\n"
        "tiffin/libtiffin_cuda.so, if it is there, has NVIDIA's CUDA runtime, under the CUDA\n"
        "Toolkit's licence.\n\n" + "".join(lines)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patchelf", required=True)
    for name in ("--command", "--module", "--licences"):
        parser.add_argument(name, type=Path, required=True)
    given = parser.parse_args()

    libraries = libraries_of(given.command) | libraries_of(given.module)
    folder = given.module.parent / FOLDER
    folder.mkdir(exist_ok=True)
    for name, path in libraries.items():
        copy = folder / private_name(name)
        shutil.copyfile(path, copy)
        output_of(given.patchelf, "--set-soname", copy.name, copy)
        relink(given.patchelf, copy, libraries, ["."])
    relink(given.patchelf, given.module, libraries, [FOLDER])
    relink(given.patchelf, given.command, libraries, places_seen_from_command())
    write_licences(libraries, given.licences)


if __name__ == "__main__":
    main()
