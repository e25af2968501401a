"""Prints, as JSON on the last line, where this interpreter and its packages are."""

import json
import os
import site
import sys

# Editable installs that work through an import hook are not on sys.path.
editable = [
    path
    for name, module in list(sys.modules.items())
    if name.startswith("__editable__")
    for path in getattr(module, "MAPPING", {}).values()
]
has_user_site = site.ENABLE_USER_SITE and site.getusersitepackages() in sys.path
layout = {
    "executable": sys.executable,
    "prefixes": [sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix],
    "packages": [path for path in sys.path + editable if os.path.isabs(path)],
    "user_base": site.getuserbase() if has_user_site else None,
    "home": os.path.expanduser("~"),
}
sys.stdout.write("\n" + json.dumps(layout))
