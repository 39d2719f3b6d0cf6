"""Speeds up the creation of AWS clients."""

from functools import cache

from botocore.loaders import JSONFileLoader, Loader


def cache_service_models():
    """List and parse botocore's JSON files once per process. By default each new session repeats both."""
    JSONFileLoader.load_file = staticmethod(cache(JSONFileLoader().load_file))
    list_services = Loader.list_available_services

    @cache
    def list_cached_services(search_paths, type_name):
        return list_services(Loader(list(search_paths), include_default_search_paths=False), type_name)

    Loader.list_available_services = lambda loader, type_name: list_cached_services(
        tuple(loader.search_paths), type_name
    )
