"""Tracks which version of the policy's weights an engine holds, and so what must be sent before it samples."""

from collections.abc import Callable, Sequence

from swiftrl.errors import require


class WeightVersion:
    def __init__(self, policy_version: Callable[[], int]) -> None:
        self.policy_version = policy_version
        self.version: int | None = None  # None while the engine has no weights of ours

    @property
    def current(self) -> bool:
        return self.version == self.policy_version()

    @property
    def needs_full_sync(self) -> bool:
        return self.version is None

    def discard(self) -> None:
        self.version = None

    def received(self, missing: Sequence[str] = ()) -> None:
        require(
            not missing,
            f"vLLM's version of this model has {len(missing)} weights that the sync did not set, such as "
            f"{next(iter(missing), '')}. Check that it runs the same model, or leave out --use_vllm.",
        )
        self.version = self.policy_version()
