from fastrl.chat.calls import FORMAT, Call, Malformed, parse_calls

__all__ = ["FORMAT", "Call", "Malformed", "parse_calls"]
