"""The way from a root to an object, and the name by which its user knows it. It holds names of code, never keys."""

from typing import NamedTuple

from cofcallbacks.masking import mask_text


class Link(NamedTuple):
    before: "Link | None"
    # The class, function or module that holds the object. A container has no name, and its label is a position.
    holder: str | None
    label: str | int
    is_users: bool = False
    is_metric: bool = False
    is_dataset: bool = False

    def from_the_root(self) -> "list[Link]":
        links, link = [self], self.before
        while link is not None:
            links.append(link)
            link = link.before
        return links[::-1]


class Name(NamedTuple):
    owner: str
    part: str | None
    is_metric: bool


def name_of(link: Link) -> Name:
    """The last attribute that the user's code holds. Only deep within a library is it that library's own."""
    links = [each for each in link.from_the_root() if each.holder and str(each.label).isidentifier()] or [link]
    metric = next((at for at, each in enumerate(links) if each.is_metric), None)
    outside = links[:metric] or links
    users = max((at for at, each in enumerate(outside) if each.is_users), default=None)
    is_near = users is not None and (metric is not None or len(links) - users <= 2)
    owner = outside[users if is_near and users is not None else -1]
    part = None if owner is links[-1] else mask_text(str(links[-1].label))
    return Name(mask_text(f"{owner.holder}.{owner.label}"), part, metric is not None)
