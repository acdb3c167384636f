"""SGLang's plug-in: `--attention-backend mixed_mla`.

Every SGLang process calls `register`, whatever its version and flags. So this module, `arguments` and
`small` lean on little of SGLang, and the others are imported only once the flag is given.
"""

import sys
from typing import Any

from ..rotation import ROTATED
from . import arguments

SCHEDULER = "sglang.srt.managers.scheduler"


def _backend(runner: Any) -> Any:
    arguments.check(runner.server_args)  # again: arguments made before plug-ins load pass no hook
    from . import backend, drafts

    drafts.install()
    return backend.Backend(runner)


def _before_loading(scheduler: Any) -> None:
    if arguments.selected(scheduler.server_args):
        from . import startup

        startup.install()


def _offer_caches(_: None, parser: Any) -> None:
    (flag,) = (action for action in parser._actions if "--kv-cache-dtype" in action.option_strings)
    flag.choices = [*flag.choices, *ROTATED]


def register() -> None:
    """Offers our names to SGLang. Its hooks do nothing until a flag gives one."""
    from sglang.srt import server_args
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    server_args.add_attention_backend_choices([arguments.NAME])
    register_attention_backend(arguments.NAME)(_backend)
    resolver = "resolve_once" if hasattr(server_args.ServerArgs, "resolve_once") else "__post_init__"
    HookRegistry.register(f"{server_args.__name__}.ServerArgs.{resolver}", arguments.resolve, HookType.AROUND)
    HookRegistry.register(f"{server_args.__name__}.ServerArgs.add_cli_args", _offer_caches, HookType.AFTER)
    # A scheduler's process has imported the module by now, and a hook would import it into the others.
    if SCHEDULER in sys.modules and arguments.version() in arguments.TESTED:
        HookRegistry.register(f"{SCHEDULER}.Scheduler.init_tp_model_worker", _before_loading, HookType.BEFORE)
