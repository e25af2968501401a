"""`Farm.rollout`: one engine on an event loop, for blocking and async farms and agents alike."""
