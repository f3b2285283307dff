"""Brokers, databases, catalogs and stores on loopback, and the proxies that put faults in front of them."""
