"""Opens both harnesses. Python starts with -S, because `site` is a third of a cold start."""

import builtins
import sys


class LateSite:
    """Runs `site` when an import first finds nothing, so installed packages still load."""

    @staticmethod
    def find_spec(name: str, *_: object) -> object:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not LateSite]  # type: ignore[comparison-overlap]
        __import__("site").main()
        return __import__("importlib.util").util.find_spec(name)


sys.meta_path.append(LateSite)  # type: ignore[arg-type]
vars(builtins).update(exit=sys.exit, quit=sys.exit)
# A warm interpreter has imported the standard library already, so no local file may shadow it.
sys.path[:] = [*filter(None, sys.path), ""]
