"""Which of the saves that wait for their upload give way to a new one."""

from collections.abc import Collection

from stepwatch.checkpoint.remote.parcel import Parcel


def choose_superseded(
    waiting: list[Parcel], new: Parcel, backlog: int, pins: Collection[int]
) -> list[Parcel]:
    """`waiting` is oldest first. It lacks the save in transit, which stays, so that some commit.

    At most `backlog` remain, the new one included. Saves under names of the user's own, which have
    no serial, stand for nothing but themselves: they neither give way nor displace any.
    """
    waiting = [parcel for parcel in waiting if parcel.serial and new.serial]
    keep, keep_every = new.retention.keep, new.retention.keep_every

    def worth(parcel: Parcel) -> int:
        if parcel.serial in pins:
            return 2
        return int(keep_every != 0 and parcel.step % keep_every == 0)

    # These would be pruned as soon as the later ones were committed.
    past_keep = waiting[: max(0, len(waiting) + 1 - keep)] if keep else []
    superseded = [parcel for parcel in past_keep if not worth(parcel)]
    others = sorted((parcel for parcel in waiting if parcel not in superseded), key=worth)
    return superseded + others[: max(0, len(others) + 1 - backlog)]
