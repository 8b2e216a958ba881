"""The page of `logitsieve play`.

The server remembers no tab. Each request carries its prompt, tokens, chain and seed, and all that
is kept between requests is a cache of what they determine.
"""
