"""Flags that name a loss, an optimizer, a metric or a callback: a built-in one, or a plugin's."""

from swiftrl.options.flag import DERIVED, flag, flag_group


@flag_group
class LossFlags:
    """The loss"""

    loss_type: list[str] = flag(
        DERIVED,
        "DPO sums several. docs/methods.md and docs/tasks.md list each method's, and its default. sft also takes a "
        "name in a plugin's `loss_map`.",
    )


@flag_group
class ExtensionFlags:
    """Other optimizers, metrics and callbacks"""

    optimizer: str | None = flag(None, "muon, galore, or a name in a plugin's `optimizers_map`. Default: --optim.")
    eval_metric: str | None = flag(None, "For a --task_type, a name in a plugin's `eval_metrics_map`. Else --metric.")
    callbacks: list[str] = flag([], "early_stop, lisa, activation_cpu_offload, or names in a plugin's `callbacks_map`.")
    optim_target_modules: list[str] = flag(
        [],
        "Parts of the names of the layers that GaLore and APOLLO project. Default: those in the model's blocks.",
        aliases=("galore_target_modules",),
    )
    use_galore: bool = flag(False, "The same as --optimizer galore: --optim galore_adamw, with the next four flags.")
    galore_rank: int = flag(128, "The rank to which GaLore projects a gradient.", least=1)
    galore_update_proj_gap: int = flag(50, "The steps between two projections.", least=1)
    galore_scale: float = flag(1.0, "The scale of the update.", above=0)
    galore_proj_type: str = flag("std", "The side to project.", choices=("std", "reverse_std", "right", "left", "full"))
    lisa_activated_layers: int = flag(0, "LISA: train this many decoder layers at a time, drawn at random.", least=0)
    lisa_step_interval: int = flag(20, "The steps between two draws.", least=1)
