def low(completion_ids):
    return [sum(token < 130 for token in ids) / len(ids) for ids in completion_ids]
