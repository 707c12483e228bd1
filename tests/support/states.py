"""Looking into states, and making those that no loader would save.

Private modules are imported late, since recorders import `support` under releases that lack them.
"""

import dataclasses
import json


def fields_of(state):
    """The named fields that all ranks share."""
    return json.loads(state["position"])


def edited_state(state, **fields):
    """With other shared fields, and a checksum that fits them. For a state without lanes."""
    from mploader.checkpoint.envelope import seal

    keys = {key: value for key, value in state.items() if key not in ("format", "checksum")}
    return seal(keys | {"position": json.dumps(fields_of(state) | fields)})


def by_old_rules(loader):
    """Gives it a state of format 2 from the start of its next epoch, and returns it."""
    from mploader.checkpoint.envelope import seal, short_hash
    from mploader.checkpoint.fingerprint import fingerprint_of
    from mploader.runtime.session import Session

    session, own = Session.of(loader), loader.state_dict()
    with session.settings.access.in_use():
        fingerprint = fingerprint_of(session.pipeline.by_rules(2).whole)
    where = {"lanes": own["lanes"]} if "lanes" in own else {"epoch": loader.epoch}
    keys = {"fingerprint": fingerprint, "outline": "", "seed": own["seed"]}
    state = seal(keys | where | {"position": [None, None, ""]}, 2)
    for key in own.keys() - state.keys():
        text = json.dumps([loader.epoch, 0, None, 0, False, []])
        state[key] = f"{text} {short_hash([fingerprint, own['seed'], key, text])}"
    loader.load_state_dict(state)
    return loader


def lengthen_old_ranges(monkeypatch, new, old):
    """Makes up a rule of format 2, by which a user's `range(new)` is `range(old)`."""
    from mploader.checkpoint.old import rules

    def rule(node):
        is_users = node.kind == "range" and node.name is None
        return dataclasses.replace(node, count=old) if is_users and node.count == new else node

    monkeypatch.setitem(rules._RULES, 2, [*rules._RULES[2], rule])
