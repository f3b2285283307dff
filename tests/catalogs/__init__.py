"""Frazil against catalogs and object stores, and the credentials that they and brokers ask for."""
