target_sources(turboquant_objects PRIVATE
  cache.c decode.c edit.c inspect.c list.c rollback.c rounds.c runs.c seal.c settle.c sizes.c step.c
  stepping.c
  file/header.c file/load.c file/load_runs.c file/reader.c file/save.c)
