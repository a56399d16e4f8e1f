"""Tensors and their slots. The managers own them; nothing here is public."""

__all__: list[str] = []
