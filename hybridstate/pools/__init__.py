"""Who holds which slot, page and checkpoint. The managers own these pools."""

__all__: list[str] = []
