"""python -m training.tools TOOL [ARGUMENTS]: keyword arguments in, one answer out, as JSON.

Left out, the arguments are read from standard input. A tool that yields has each item written at
once, as a line with a list of one, before an empty answer.
"""

import importlib
import json
import sys
import traceback
from collections.abc import Iterator

from imagenet18.agent.redaction import redact_text
from imagenet18.errors import Error
from imagenet18.signals import die_with_parent
from training.errors import importing, needing

# Each tool's module, and the extra that it needs.
_TOOLS = {
    "survey": ("tools.prepare", "data"),
    "prepare": ("tools.prepare", "data"),
    "link_or_pack": ("tools.prepare", "data"),
    "check": ("tools.check", "data"),
    "bench_loader": ("tools.check", "data"),
    "check_node": ("tools.check_node", "train"),
    "check_model": ("tools.models", "train"),
    "check_weights": ("tools.models", "train"),
    "merge_settings": ("tools.models", "train"),
    "export": ("tools.models", "train"),
    "evaluate": ("tools.score", "train"),
    "predict": ("tools.score", "train"),
    "precompile": ("engine.compiling", "train"),
    "time_steps": ("bench", "train"),
}


def main(tool: str) -> int:
    die_with_parent()
    arguments = json.loads(sys.argv[2]) if sys.argv[2:] else json.load(sys.stdin)
    answers, sys.stdout = sys.stdout, sys.stderr  # a library's chatter must not spoil the answer
    name, extra = _TOOLS[tool]
    try:
        with needing(extra):
            with importing():
                module = importlib.import_module(f"training.{name}")
            answer = getattr(module, tool)(**arguments)
            if isinstance(answer, Iterator):
                for item in answer:
                    print(json.dumps([item]), file=answers, flush=True)
                answer = {}
            status = 0
    except Error as error:
        answer = {"problem": error.problem, "fix": error.fix}
        status = error.exit_status
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        answer = {"problem": str(error), "fix": ""}
        status = 1
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        answer = {"problem": problem, "fix": "", "traceback": traceback.format_exc()}
        status = 1
    if status:
        answer = {key: redact_text(text) for key, text in answer.items()}
    print(json.dumps(answer), file=answers, flush=True)  # an exit may flush only `sys.stdout`
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
