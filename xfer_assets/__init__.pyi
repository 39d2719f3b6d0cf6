# The public API and the registry of pipelines, read by type checkers and at run time.
from .engine.stream import Stream as Stream
from .errors import XferError as XferError
from .orchestration.definitions import build_definitions as build_definitions
from .orchestration.loader import load_pipelines as load_pipelines
from .orchestration.resources import MongoResource as MongoResource
from .orchestration.resources import OpenSearchResource as OpenSearchResource
from .orchestration.resources import SmtpResource as SmtpResource
from .orchestration.resources import WarehouseResource as WarehouseResource
from .orchestration.yaml_documents import validate_defs_encoding as validate_defs_encoding
from .pipelines.datastore_import.component import DatastoreImport as DatastoreImport
from .pipelines.mongo_export.component import MongoExport as MongoExport
from .pipelines.mongo_export.database import MongoDatabaseExport as MongoDatabaseExport
from .pipelines.mongo_load.component import MongoLoad as MongoLoad
from .pipelines.mongo_report.component import MongoReport as MongoReport
from .pipelines.search_reconcile.component import SearchReconcile as SearchReconcile
from .pipelines.simpledb_load.component import SimpleDbLoad as SimpleDbLoad
