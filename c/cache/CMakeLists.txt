target_sources(turboquant_objects PRIVATE
  batch.c cache.c decode.c edit.c guard.c inspect.c list.c rollback.c rounds.c runs.c seal_rows.c
  seal_tiles.c settle.c sizes.c step.c
  file/header.c file/load.c file/load_runs.c file/reader.c file/save.c)
