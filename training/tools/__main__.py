"""python -m training.tools TOOL: keyword arguments in, and one answer out, both as JSON."""

import importlib
import json
import sys
import traceback

from imagenet18.errors import Error
from training.extras import needing

_EXTRAS = {"survey": "train", "evaluate": "train"}


def main(tool: str) -> int:
    arguments = json.load(sys.stdin)
    answers, sys.stdout = sys.stdout, sys.stderr  # a library's chatter must not spoil the answer
    try:
        with needing(_EXTRAS[tool]):
            module = importlib.import_module(f"training.tools.{tool}")
        answer, status = getattr(module, tool)(**arguments), 0
    except Error as error:
        answer, status = {"problem": error.problem, "fix": error.fix}, error.exit_status
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        answer, status = {"problem": problem, "fix": "", "traceback": traceback.format_exc()}, 1
    json.dump(answer, answers)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
