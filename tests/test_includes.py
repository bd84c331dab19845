"""Each folder includes only its own headers and those of the folders before it, so there is no cycle."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent

ORDER = """
    kernels engine/support engine/storage engine/storage/s3 engine/messages engine/shapes engine/containers
    engine/layout engine/edits engine/models
    engine/formats/common engine/formats/quantized
    engine/formats/trainers engine/formats/consolidated engine/formats/dcp engine/formats/ort engine/formats/lightning
    engine/formats/deepspeed engine/formats/deepspeed/reader engine/formats/deepspeed/writer engine/formats/universal
    engine/formats/ranks engine/formats/megatron engine/formats
    engine/conversion/edits engine/conversion
    engine/analysis/values engine/analysis/verify engine/analysis/diff engine/analysis/doctor
    engine/runs/config engine/runs/folder engine/runs/launchers engine/runs/watch engine/runs/health engine/runs/launch
    engine/training/collectives engine/training/state engine/training/optimizers engine/training engine/training/models
    engine/service engine/service/serve engine/include/shardscope
    views/common views/inspector views/conversion views/console views/health app/gui/window app/gui app/cli app/worker
    app/python app/s3
""".split()

# The window reads no file itself, and `shardscope` links no libtorch.
SEES_ONLY = {("views", "app/gui"): ("engine/support", "engine/messages", "views", "app/gui")}
NEVER_SEES = {("engine/service", "app/cli"): ("engine/training", "views")}

SOURCES = [path for top in ("kernels", "engine", "views", "app") for path in (ROOT / top).rglob("*")
           if path.suffix in (".h", ".cpp", ".cu")]


def faults_of(folder, text):
    if folder not in ORDER:
        return [f"{folder} has no place in the order"]
    faults = []
    for header in re.findall(r'^\s*#\s*include "((?:kernels|engine|views|app|tests)/[^"]+)"', text, re.MULTILINE):
        if (header.rpartition("/")[0] not in ORDER[:ORDER.index(folder) + 1]
                or any(folder.startswith(who) and not header.startswith(what) for who, what in SEES_ONLY.items())
                or any(folder.startswith(who) and header.startswith(what) for who, what in NEVER_SEES.items())):
            faults.append(f"{folder} may not include {header}")
    return faults


def test_includes_point_one_way():
    assert {str(path.parent.relative_to(ROOT)) for path in SOURCES} >= set(ORDER)
    assert [(path.name, fault) for path in SOURCES
            for fault in faults_of(str(path.parent.relative_to(ROOT)), path.read_text())] == []


def test_a_wrong_include_is_caught():
    assert faults_of("engine/layout", '#include "engine/formats/open.h"')
    assert faults_of("views/common", '#include "engine/layout/layout.h"')
    assert faults_of("app/cli", '#include "engine/training/engine.h"')
    assert faults_of("engine/new_folder", "")


def test_formats_and_analyses_touch_no_file_system():
    """They go through a Location, and so work on any store. An `fs::path` only takes a name apart."""
    folders = tuple(str(ROOT / "engine" / name) for name in
                    ("containers", "layout", "edits", "models", "formats", "conversion", "analysis"))
    uses = [(path.name, use) for path in SOURCES if str(path).startswith(folders)
            for use in re.findall(r"\bfs::(?!path\b)\w+|\bFileHandle\b|\breadFile\b", path.read_text())]
    assert uses == []
