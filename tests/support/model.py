"""What each op means, written with plain lists and nothing from mploader."""


def batch(items, size, drop_remainder=False):
    groups = [items[start : start + size] for start in range(0, len(items), size)]
    return [group for group in groups if len(group) == size or not drop_remainder]


def pad(rows, value=0, width=None):
    width = max(map(len, rows)) if width is None else width
    return [row + [value] * (width - len(row)) for row in rows]


def choose(inputs, choices, stop_on_empty):
    inputs, result = [list(items) for items in inputs], []
    for choice in choices:
        if inputs[choice]:
            result.append(inputs[choice].pop(0))
        elif stop_on_empty:
            break
    return result


def interleave(inputs, cycle_length, block_length):
    waiting, slots, result = [list(items) for items in inputs], [None] * cycle_length, []
    while waiting or any(slot is not None for slot in slots):
        for index in range(cycle_length):
            if slots[index] is None and waiting:
                slots[index] = waiting.pop(0)
            if slots[index] is not None:
                block, slots[index] = slots[index][:block_length], slots[index][block_length:]
                result += block
                if len(block) < block_length:
                    slots[index] = None
    return result


def take_while(items, predicate):
    stop = next((index for index, item in enumerate(items) if not predicate(item)), None)
    return items[:stop]


def scan(items, state, step):
    result = []
    for item in items:
        state, output = step(state, item)
        result.append(output)
    return result


def bucket(rows, boundaries, sizes, drop_remainder=False):
    buckets, result = [[] for _ in sizes], []
    for row in rows:
        index = len([boundary for boundary in boundaries if len(row) >= boundary])
        buckets[index].append(row)
        if len(buckets[index]) == sizes[index]:
            result.append(pad(buckets[index]))
            buckets[index] = []
    return result + [pad(rest) for rest in buckets if rest and not drop_remainder]


def pack(sequences, length, max_segments=None):
    rows = []
    for piece in (piece for sequence in sequences for piece in batch(sequence, length)):
        is_full = not rows or len(rows[-1]) == max_segments
        if is_full or sum(map(len, rows[-1])) + len(piece) > length:
            rows.append([])
        rows[-1].append(piece)
    return [
        {
            name: pad([values], width=length)[0]
            for name, values in {
                "tokens": [token for piece in row for token in piece],
                "segment_ids": [number for number, piece in enumerate(row, 1) for _ in piece],
                "positions": [place for piece in row for place in range(len(piece))],
            }.items()
        }
        for row in rows
    ]


def take_turns(lanes):
    return [
        lane[turn] for turn in range(max(map(len, lanes))) for lane in lanes if turn < len(lane)
    ]


def rank_share(items, rank, world_size, remainder):
    """Pairs of an element and whether it is padding."""
    own = [(item, False) for item in items[rank::world_size]]
    if remainder == "drop":
        return own[: len(items) // world_size]
    short = remainder == "pad" and len(own) * world_size < len(items)
    return [*own, (own[-1][0] if own else items[0], True)] if short else own


def packed(rows, length):
    """From rows that are lists of pieces."""
    return [pack(row, length)[0] for row in rows]


def concatenated(sequences, length, max_segments=None):
    rows = []
    for index, sequence in enumerate(sequences):
        for token in sequence:
            is_next = bool(rows) and rows[-1][-1][0] != index
            if (
                not rows
                or len(rows[-1]) == length
                or (is_next and len(dict(rows[-1])) == max_segments)
            ):
                rows.append([])
            rows[-1].append((index, token))
    return packed(
        [[[token for i, token in row if i == index] for index in dict(row)] for row in rows],
        length,
    )


def best_fit(sequences, length, window):
    result = []
    for pieces in batch([piece for each in sequences for piece in batch(each, length)], window):
        rows = []
        room = lambda row, pieces=pieces: length - sum(len(pieces[index]) for index in row)
        for index in sorted(range(len(pieces)), key=lambda index: -len(pieces[index])):
            fitting = [row for row in rows if room(row) >= len(pieces[index])]
            if fitting:
                min(fitting, key=room).append(index)
            else:
                rows.append([index])
        result += [[pieces[index] for index in row] for row in sorted(map(sorted, rows))]
    return packed(result, length)


def window(items, size, shift, stride, drop_remainder):
    windows = [items[start::stride][:size] for start in range(0, len(items), shift)]
    return [each for each in windows if len(each) == size or not drop_remainder]


def group_by_window(items, key_of, size_of):
    groups, result = {}, []
    for item in items:
        groups.setdefault(key := key_of(item), []).append(item)
        if len(groups[key]) == size_of(key):
            result.append((key, groups.pop(key)))
    return result + sorted(groups.items())


def rebatch(items, sizes):
    items, result = list(items), []
    while items:
        size = sizes[len(result) % len(sizes)]
        result.append(items[:size])
        del items[:size]
    return result
