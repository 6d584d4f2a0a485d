"""A reward that a random model's tokens tell apart, though no tokenizer knows them."""


def even_share(completion_ids, **_):
    return [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
