"""DataX and DataWorks job files, translated into the settings of a MongoLoad."""
