def unavailable(device):
    return "not built"
