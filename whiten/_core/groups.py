"""How `num_groups` and `num_channels` split a layer's features."""

import warnings


def count_groups(num_features: int, num_groups: int, num_channels: int | None, warn: bool = True) -> int:
    if num_channels is None:
        if num_features % num_groups:
            published = _halved_to_divide(num_features, -(-num_features // num_groups))
            raise ValueError(
                f"num_groups={num_groups} does not divide the {num_features} features into equal groups. "
                f"Pass num_channels={published} in its place for the groups that the published IterNorm makes"
            )
        return num_groups
    size = _halved_to_divide(num_features, num_channels)
    if num_groups not in (1, num_features // size):
        raise ValueError(
            f"num_groups={num_groups} contradicts num_channels={num_channels}, which splits {num_features} "
            f"features into {num_features // size} groups. Pass only one; the published IterNorm obeys "
            "num_channels"
        )
    if warn and size < min(num_channels, num_features):
        warnings.warn(
            f"num_channels={num_channels} does not divide {num_features} features; using groups of {size}",
            stacklevel=5,
        )
    return num_features // size


def _halved_to_divide(num_features: int, size: int) -> int:
    while num_features % size:
        size //= 2
    return size
