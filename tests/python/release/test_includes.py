"""scripts/check-includes rejects the includes that go against the architecture."""

import subprocess

import pytest

from processes import ROOT


@pytest.mark.parametrize(
    ("includes", "error"),
    [
        ({"src/server/a.h": "storage/b.h", "src/storage/b.h": "tiffin/types.h"}, ""),
        ({"src/client/a.cc": "server/b.h"}, "which client may not use"),
        ({"src/kv/a/a.h": "kv/b/b.h", "src/kv/b/b.h": "kv/a/a.h"}, "include each other"),
        ({"include/tiffin/a.h": "util/b.h"}, "may include only each other"),
        ({"src/other/a.h": "util/b.h"}, "is in none of the parts"),
    ],
)
def test_includes(folder, includes, error):
    for file, included in includes.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(f'#include "{included}"\n')
    done = subprocess.run([ROOT / "scripts/check-includes", folder], capture_output=True, text=True)
    assert (done.returncode, error in done.stderr) == (1 if error else 0, True)
