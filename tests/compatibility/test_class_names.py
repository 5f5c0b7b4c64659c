import re
from collections import defaultdict
from pathlib import Path

import khop


def test_class_names_are_unique():
    package, paths_by_name = Path(khop.__file__).parent, defaultdict(list)
    for path in package.rglob("*.py"):
        for name in re.findall(r"^ *class (\w+)[(:\[]", path.read_text("utf-8"), re.MULTILINE):
            paths_by_name[name].append(path.relative_to(package).as_posix())
    assert "NodePredictor" in paths_by_name
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}
