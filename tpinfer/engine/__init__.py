"""The step loop: scheduling, the cache, the vision feed and sampling."""
