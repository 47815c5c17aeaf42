from tests.lens.conftest import corpus, fitted, model  # noqa: F401
