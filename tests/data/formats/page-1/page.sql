PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY AUTOINCREMENT, visitor TEXT NOT NULL, name TEXT NOT NULL, server INTEGER NOT NULL,
    outcome TEXT NOT NULL DEFAULT '', error TEXT, warnings TEXT NOT NULL DEFAULT '[]', made TEXT NOT NULL DEFAULT '[]',
    bytes INTEGER NOT NULL, request TEXT NOT NULL, UNIQUE (visitor, name)
);
INSERT INTO "jobs" VALUES(1,'00000000000000000000000000000000','a',0,'',NULL,'[]','[0]',82,'{"prompt": "a fox", "seed": 5, "steps": 2, "width": 16, "height": 16, "n_iter": 3}');
INSERT INTO "jobs" VALUES(2,'00000000000000000000000000000000','b',0,'',NULL,'[]','[]',84,'{"prompt": "a hen", "seed": 9, "override_settings": {"sd_model_checkpoint": "gone"}}');
CREATE TABLE pictures (
    id INTEGER PRIMARY KEY AUTOINCREMENT, visitor TEXT NOT NULL, name TEXT NOT NULL UNIQUE, job INTEGER NOT NULL,
    width INTEGER NOT NULL, height INTEGER NOT NULL, bytes INTEGER NOT NULL, deleted REAL, text TEXT NOT NULL
);
INSERT INTO "pictures" VALUES(1,'00000000000000000000000000000000','20261231-133001-cb47fe58b467.png',1,16,16,261,NULL,'a fox
Steps: 2, Sampler: Euler, CFG scale: 3.0, Seed: 5, Size: 16x16, Model: demo, RNG: CPU, Prompt syntax: a1111, sdgraph format: 3, Version: sdgraph 0.1.0');
CREATE INDEX pictures_by_visitor ON pictures (visitor);
CREATE INDEX pictures_by_job ON pictures (job);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('jobs',2);
INSERT INTO "sqlite_sequence" VALUES('pictures',1);
COMMIT;
