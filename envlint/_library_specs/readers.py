"""The specifications of library code that reads a variable or takes a path.

The fix safety analysis and the pytest plugin use them to find the tests that depend on a leak.
"""

from envlint._library_specs.spec_types import PathFunctionSpec, ReadEffect, ReaderSpec

HOME_VARIABLES = ("HOME", "USERPROFILE", "HOMEDRIVE", "HOMEPATH")
_USER_DIRECTORIES = (*HOME_VARIABLES, "XDG_*", "APPDATA", "LOCALAPPDATA")
_PROXIES = ("*_PROXY", "*_proxy")
_HTTP = (*_PROXIES, "SSL_CERT_FILE", "SSL_CERT_DIR")
_AWS = ("AWS_*", "BOTO_CONFIG", *HOME_VARIABLES)
_GOOGLE = (
    *("GOOGLE_*", "GCLOUD_*", "CLOUDSDK_*", "GCE_METADATA_*"),
    *("*_EMULATOR_HOST", "API_ENDPOINT_OVERRIDE", *HOME_VARIABLES),
)
_GEMINI = ("GEMINI_*", *_GOOGLE)
_OPENAI = ("OPENAI_*", "AZURE_OPENAI_*")
_ANTHROPIC = ("ANTHROPIC_*", "CLOUD_ML_REGION", *_AWS)
_HUGGING_FACE = ("HF_*", "HUGGING_FACE_HUB_TOKEN", "HUGGINGFACE*", "XDG_CACHE_HOME")
_POSTGRESQL = (
    *("PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGUSER", "PGPASSWORD", "PGPASSFILE"),
    *("PGSERVICE", "PGSERVICEFILE", "PGSYSCONFDIR", "PGOPTIONS", "PGTARGETSESSIONATTRS"),
    *("PGSSL*", "PGGSS*", "PGREQUIRE*", "PGKRBSRVNAME"),
)
_MODEL_PROVIDERS = {
    ("openai", "langchain_openai"): _OPENAI,
    ("anthropic", "langchain_anthropic"): _ANTHROPIC,
    ("langchain_aws",): ("ANTHROPIC_*", "REDIS_URL", *_AWS),
    ("google.genai", "langchain_google_genai"): _GEMINI,
    ("langchain_google_vertexai",): _GOOGLE,
    ("huggingface_hub", "langchain_huggingface"): _HUGGING_FACE,
    ("cohere", "langchain_cohere"): ("COHERE_*", "CO_API_*"),
    ("groq", "langchain_groq"): ("GROQ_*",),
    ("ollama", "langchain_ollama"): ("OLLAMA_*",),
    ("langchain_deepseek",): ("DEEPSEEK_*", *_OPENAI),
    ("langchain_fireworks",): ("FIREWORKS_*",),
    ("langchain_mistralai",): ("MISTRAL_*",),
    ("langchain_perplexity",): ("PERPLEXITY_*", "PPLX_*"),
    ("langchain_together",): ("TOGETHER_*", *_OPENAI),
    ("langchain_xai",): ("XAI_*", *_OPENAI),
}
_ANY_MODEL_PROVIDER = (
    *("*_API_KEY", "*_API_BASE", "*_API_TOKEN", "AZURE_*"),
    *dict.fromkeys(name for names in _MODEL_PROVIDERS.values() for name in names),
)
"""The variables of a client that selects its provider by the model's name."""
_LITELLM_PREFIXES = (
    *("AGENTCORE", "BEDROCK", "CHATGPT", "CLOUDFLARE", "COMETAPI", "DASHSCOPE", "DATABRICKS"),
    *("DATAFORSEO", "DATAROBOT", "GIGACHAT", "GITHUB_COPILOT", "LITELLM", "SNOWFLAKE", "VERTEX"),
    *("VERTEXAI", "WATSONX", "WX"),
)
_LITELLM = (
    *(f"{prefix}_*" for prefix in _LITELLM_PREFIXES),
    *("*_AI_TOKEN", "*_API_SECRET", "GCS_*BUCKET_NAME", "USE_LITELLM_PROXY", *_ANY_MODEL_PROVIDER),
)

_CLIENTS = {
    "urllib.request.urlopen": _HTTP,
    "requests.*": (*_PROXIES, "NETRC", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", *HOME_VARIABLES),
    "httpx.*": _HTTP,
    **dict.fromkeys(
        ("boto3.*", "botocore.session.*", "aioboto3.*", "aiobotocore.session.*", "s3fs.*"), _AWS
    ),
    "azure.identity.*": ("AZURE_*", *HOME_VARIABLES),
    **dict.fromkeys(("google.auth.*", "google.cloud.*", "gcsfs.*", "firebase_admin.*"), _GOOGLE),
    "docker.*": ("DOCKER_*", *HOME_VARIABLES),
    "kubernetes.*": ("KUBECONFIG", "KUBERNETES_*", *HOME_VARIABLES),
    **{
        f"{package}.*": names
        for packages, names in _MODEL_PROVIDERS.items()
        for package in packages
    },
    "langchain.chat_models.init_chat_model": _ANY_MODEL_PROVIDER,
    "langchain.embeddings.init_embeddings": _ANY_MODEL_PROVIDER,
    "langchain.agents.create_agent": _ANY_MODEL_PROVIDER,
    "litellm.*": _LITELLM,
    "mlflow.*": ("MLFLOW_*",),
    "sentry_sdk.init": ("SENTRY_*",),
    "wandb.*": ("WANDB_*",),
    **dict.fromkeys(
        ("psycopg.*", "psycopg2.*", "psycopg_pool.*", "aiopg.*", "asyncpg.*"),
        (*_POSTGRESQL, *HOME_VARIABLES),
    ),
    **dict.fromkeys(
        ("sqlalchemy.create_engine", "sqlalchemy.ext.asyncio.create_async_engine"), _POSTGRESQL
    ),
    "dj_database_url.config": ("DATABASE_URL",),
    # The methods of django-environ's `Env` that have a default variable, after any `prefix`
    **{
        f"*.{method}{suffix}": (f"{variable}_URL", f"*_{variable}_URL")
        for method, variable in [
            *[("db", "DATABASE"), ("cache", "CACHE"), ("email", "EMAIL")],
            *[("search", "SEARCH"), ("channels", "CHANNELS")],
        ]
        for suffix in ("", "_url")
        if method + suffix != "search"
    },
}
"""The variables that select the server, account or configuration file of each client library."""

READER_SPECS = (
    ReaderSpec("pathlib.Path.home", HOME_VARIABLES, ReadEffect.RETURNS_PATH),
    ReaderSpec("*.expanduser", HOME_VARIABLES, ReadEffect.RETURNS_PATH),
    *(
        ReaderSpec(name, _USER_DIRECTORIES, ReadEffect.RETURNS_PATH)
        for name in ("platformdirs.*", "appdirs.*", "click.get_app_dir", "typer.get_app_dir")
    ),
    ReaderSpec("shutil.which", ("PATH", "PATHEXT"), ReadEffect.INSPECTS),
    ReaderSpec("shutil.get_terminal_size", ("COLUMNS", "LINES"), ReadEffect.INSPECTS),
    ReaderSpec("getpass.getuser", ("LOGNAME", "USER", "LNAME", "USERNAME"), ReadEffect.INSPECTS),
    ReaderSpec("*.from_prefixed_env", ("FLASK_*",), ReadEffect.INSPECTS),
    ReaderSpec("time.tzset", ("TZ",), ReadEffect.CACHES),
    *(ReaderSpec(name, names, ReadEffect.HAS_SIDE_EFFECT) for name, names in _CLIENTS.items()),
)

# `open` has a side effect if its mode writes.
PATH_FUNCTION_SPECS = (
    PathFunctionSpec("builtins.open", ReadEffect.INSPECTS),
    PathFunctionSpec("*.open", ReadEffect.INSPECTS),
    PathFunctionSpec("os.listdir", ReadEffect.INSPECTS, defaults_to_directory=True),
    PathFunctionSpec("os.scandir", ReadEffect.INSPECTS, defaults_to_directory=True),
    *(
        PathFunctionSpec(f"os.{name}", ReadEffect.INSPECTS)
        for name in ("stat", "lstat", "walk", "access")
    ),
    *(
        PathFunctionSpec(f"os.path.{name}", ReadEffect.INSPECTS)
        for name in ("exists", "lexists", "isfile", "isdir", "islink", "getsize", "samefile")
    ),
    *(PathFunctionSpec(f"glob.{name}", ReadEffect.INSPECTS) for name in ("glob", "iglob")),
    *(
        PathFunctionSpec(f"*.{name}", ReadEffect.INSPECTS)
        for name in ("read_text", "read_bytes", "exists", "is_file", "is_dir", "iterdir", "glob")
    ),
    *(
        PathFunctionSpec(f"os.{name}", ReadEffect.HAS_SIDE_EFFECT)
        for name in ("remove", "unlink", "rmdir", "removedirs", "mkdir", "makedirs", "rename")
    ),
    *(
        PathFunctionSpec(f"os.{name}", ReadEffect.HAS_SIDE_EFFECT)
        for name in ("replace", "chmod", "symlink", "truncate")
    ),
    *(
        PathFunctionSpec(f"shutil.{name}", ReadEffect.HAS_SIDE_EFFECT)
        for name in ("rmtree", "move", "copy", "copy2", "copyfile", "copytree", "make_archive")
    ),
    *(
        PathFunctionSpec(f"*.{name}", ReadEffect.HAS_SIDE_EFFECT)
        for name in ("write_text", "write_bytes", "touch", "mkdir", "unlink", "rmdir", "symlink_to")
    ),
    *(
        PathFunctionSpec(name, ReadEffect.HAS_SIDE_EFFECT)
        for name in ("sqlite3.connect", "shelve.open", "dbm.open")
    ),
    PathFunctionSpec("logging.FileHandler", ReadEffect.HAS_SIDE_EFFECT),
    PathFunctionSpec("zipfile.ZipFile", ReadEffect.INSPECTS),
    *(
        PathFunctionSpec(f"numpy.{name}", ReadEffect.HAS_SIDE_EFFECT)
        for name in ("savez", "savetxt")
    ),
    *(
        PathFunctionSpec(f"*.{name}", ReadEffect.HAS_SIDE_EFFECT, takes_argument=True)
        for name in ("to_csv", "to_excel", "to_parquet", "to_pickle", "savefig", "extractall")
    ),
)
