"""From a conversation to a request that has been planned and found to fit."""
