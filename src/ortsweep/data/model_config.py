"""Reads a transformers config whose settings may lie in a part of it, such as `text_config`, `encoder` or `decoder`."""

from typing import Any, Literal


def setting_of(config: Any, name: str) -> Any:
    """Returns the config's own value, or else that of its text model. None if neither has one."""
    return _first([config, config.get_text_config()], [name])


def set_setting(config: Any, name: str, value: Any) -> None:
    """Sets it in both places, since some of a model's code reads the one and some the other."""
    for each in (config, config.get_text_config()):
        setattr(each, name, value)


def most_tokens(config: Any, side: Literal["encoder", "decoder"]) -> int:
    """Returns how many positions the model has, or 0 if it sets no limit. A model with one side has it for both."""
    part = getattr(config, side) if side in config.sub_configs else config
    names = [f"max_{side}_position_embeddings", "max_position_embeddings", "max_seq_len", "max_target_positions"]
    return max(0, int(_first([part.get_text_config(), config], names) or 0))


def _first(configs: list[Any], names: list[str]) -> Any:
    found = (getattr(each, name, None) for each in configs for name in names)
    return next((value for value in found if value is not None), None)
