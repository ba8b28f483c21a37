"""seq_flow_lite's text features, one token at a time in Python integers, as an oracle."""

import math

import numpy as np

A, B, MASK = 0xC6A4A7935BD1E995, 0x9E3779B97F4A7835, 2**64 - 1


def mix(value):
    value &= MASK
    return value ^ (value >> 47)


def load(chunk):
    value = 0
    for place, byte in enumerate(chunk):
        value |= (byte - 256 if byte >= 128 else byte) << 8 * place
    return value & MASK


def murmur(token, count):
    data = token.encode() or b"<null>"
    u, v = len(data) * A & MASK, 0
    for start in range(0, len(data), 8):
        chunk = data[start : start + 8]
        u = (u ^ (mix(load(chunk) * A) * A if len(chunk) == 8 else load(chunk))) * A & MASK
        v ^= u
    u = mix(u) * A & MASK
    words = [mix(u), mix((v ^ u) * B) * B & MASK]
    while len(words) < count:
        t = mix(words[-2]) * A & MASK
        words += [mix((words[-1] ^ t) * B) * B & MASK, mix(t)]
    return words[:count]


def ternary(words, size):
    return [(0, 1, -1, 0)[words[k // 32] >> 2 * (k % 32) & 3] for k in range(size)]


def window(text, size):
    return b" ".join(text.encode().split()[:size]).decode()


def byte_ids(text, size, width):
    ids = [byte + 3 for byte in window(text, size).encode()[:width]]
    return ids + [0] * (width - len(ids)), len(ids)


def tokens(text, settings):
    text, spaced = window(text, settings.max_seq_len), ""
    for place, character in enumerate(text):
        separates = character != " " and character in settings.token_separators
        spaced += " " * (separates and spaced[-1:] not in ("", " ")) + character
        spaced += " " * (separates and character != "'" and text[place + 1 : place + 2] not in ("", " "))
    pieces = [piece for piece in spaced.split(" ") if piece] if settings.split_on_space else list(spaced)
    limit = settings.max_seq_len - max(settings.add_bos_tag + settings.add_eos_tag, 1)
    lowered = [[character.lower()[0] for character in piece] for piece in pieces[:limit]]
    return ["".join(c for c in piece if not settings.vocabulary or c in settings.vocabulary) for piece in lowered]


def projection(text, settings):
    words = tokens(text, settings)
    tagged = ["<BOS>"] * settings.add_bos_tag + words + ["<EOS>"] * settings.add_eos_tag
    rows, seen = np.zeros((settings.max_seq_len, settings.feature_size), np.float32), []
    for row, token in zip(rows, tagged, strict=False):
        hashed = murmur(token, math.ceil(settings.feature_size / 32))
        row[:] = ternary(hashed, settings.feature_size)
        if settings.word_novelty_bits:
            row[-1] = 2 * min(seen.count(hashed[0]) / 2**settings.word_novelty_bits, 1) - 1
        if settings.doc_size_levels:
            row[-2] = 2 * min(math.log2(max(len(words), 1)) / settings.doc_size_levels, 1) - 1
        seen.append(hashed[0])
    return rows, len(tagged)


def distorted(words, probability, random):
    """The original's procedure, with its one remembered character."""
    remembered = None
    for word in words:
        letters = list(word)
        if random.random() < probability and letters:
            kind, at = random.random(), random.randrange(len(letters))
            if kind < 0.33:
                remembered = letters.pop(at)
            elif kind < 0.66:
                if len(letters) > 2:
                    remembered = letters.pop(at)
                    letters.insert(random.randrange(len(letters)), remembered)
            elif remembered:
                letters.insert(at, remembered)
        yield "".join(letters)
