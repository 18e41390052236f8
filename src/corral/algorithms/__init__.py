"""Each algorithm in a folder of its own, the registry of them, and `Config`, which joins their settings to a run's.

An algorithm's `settings.py` and `record.py` import nothing heavy, so that `corral --help` stays instant.
"""
