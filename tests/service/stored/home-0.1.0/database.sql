BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE application_versions (
    version_id TEXT NOT NULL PRIMARY KEY,
    version_name TEXT NOT NULL UNIQUE,
    version_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL);
INSERT INTO "application_versions" VALUES('896a7cce-8e60-4a51-916b-cb75da915576','1',1798178506000,1798178506000,'prunery');
CREATE TABLE dbos_migrations (version INTEGER NOT NULL PRIMARY KEY);
INSERT INTO "dbos_migrations" VALUES(142);
CREATE TABLE "durable_object_state" (
    "application_name" TEXT NOT NULL,
    "object_name" TEXT NOT NULL,
    "object_id" TEXT NOT NULL,
    "key" TEXT NOT NULL,
    "value" TEXT NOT NULL,
    "serialization" TEXT,
    "updated_at" INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY ("application_name", "object_name", "object_id", "key")
);
CREATE TABLE "external_objects" (
    "object_key" TEXT NOT NULL,
    "store_id" TEXT NOT NULL,
    "workflow_uuid" TEXT NOT NULL,
    "created_at" INTEGER NOT NULL,
    PRIMARY KEY ("store_id", "object_key")
);
CREATE TABLE files (
	id TEXT NOT NULL, 
	owner_id TEXT, 
	expires_at DOUBLE, 
	name TEXT NOT NULL, 
	size BIGINT NOT NULL, 
	sha256 TEXT NOT NULL, 
	CONSTRAINT pk_files PRIMARY KEY (id)
);
INSERT INTO "files" VALUES('1manwn1x8ftwfewb','1manwn20msy32mm8',NULL,'model.pt2',100,'dde6f77c73a13fcf8b6d378adf548dd0e910742cb966ed5e59b5d11d0a598d56');
INSERT INTO "files" VALUES('1manwn2248y22rfk','1manwn22m6kbbb7x',NULL,'data.npz',5,'4b8e55b3c09bf0e2fb7262b2553104498f32d91b92edfca813c8629f68e5afa3');
INSERT INTO "files" VALUES('1manwn2t0hrd3xfp','1manwn2q74nrx0pn',NULL,'splits/train',2,'aec400e3e65dc09b31513694bc9893b91a8f4eafb8f1d882e5dcd4e141ebff52');
INSERT INTO "files" VALUES('1manwn3h8gzxh42m','1manwn39qgz733sa',NULL,'model.pt2',20,'2fe3c3da9013aa340319956a9c1746790d6080160675dda55c4aefed722b327b');
INSERT INTO "files" VALUES('1manwn3h9ykeasz5','1manwn39qgz733sa',NULL,'recipe.json',21,'4443663f7c60c0221d137957836a4955e312d2432a0fadc2564f270767a0059e');
INSERT INTO "files" VALUES('1manwn3h906sdaks','1manwn39qgz733sa',NULL,'report.json',1117,'7387af8856a90b1793e222f5ab7167d3b662565146d22f82fa4671369853df68');
INSERT INTO "files" VALUES('1manwn3h9dry4bvg','1manwn39qgz733sa',NULL,'weights.safetensors',22,'8fbd2e88c24183e017ae42ae0d316d31a5e64798d221ed9a6f7ed0b065b450c7');
INSERT INTO "files" VALUES('1manwn3wav3x4p4a','1manwn3nq8mh2w8x',NULL,'model.pt2',20,'33165d2896d73fa3eb092f09d04d695ff9a50118dcc16875ab49cabf215427cd');
INSERT INTO "files" VALUES('1manwn3wahzjfpjg','1manwn3nq8mh2w8x',NULL,'recipe.json',21,'4443663f7c60c0221d137957836a4955e312d2432a0fadc2564f270767a0059e');
INSERT INTO "files" VALUES('1manwn3wa7728c38','1manwn3nq8mh2w8x',NULL,'report.json',1118,'ff9bf9be3781a2c15581229730939555ed785152de21ecc59f1a9094010f4c7c');
INSERT INTO "files" VALUES('1manwn3wawge0e47','1manwn3nq8mh2w8x',NULL,'weights.safetensors',22,'639dca230685e2b138b3767ba588d448cedfa7b6365e756f9c0420c02666445e');
INSERT INTO "files" VALUES('1manwn4chsxz2x8t','1manwn3zh55fnw1k',NULL,'model.onnx',15,'91018f02f7792e47067f54fb3a6a8897b15bf5b0975a827492b4381777d687d0');
INSERT INTO "files" VALUES('1manwn4cjbge28zh','1manwn3zh55fnw1k',NULL,'model.pt2',20,'33165d2896d73fa3eb092f09d04d695ff9a50118dcc16875ab49cabf215427cd');
INSERT INTO "files" VALUES('1manwn4cjg0web7d','1manwn3zh55fnw1k',NULL,'recipe.json',21,'4443663f7c60c0221d137957836a4955e312d2432a0fadc2564f270767a0059e');
INSERT INTO "files" VALUES('1manwn4cjdfe9yg7','1manwn3zh55fnw1k',NULL,'report.json',1117,'40d64ec7d9b7d3d7286a575bb61bf3c1939169d316402e9b164bfc45b974af1d');
INSERT INTO "files" VALUES('1manwn4cjp3317ph','1manwn3zh55fnw1k',NULL,'weights.safetensors',22,'639dca230685e2b138b3767ba588d448cedfa7b6365e756f9c0420c02666445e');
INSERT INTO "files" VALUES('1manwn4jmrtcgjkc','1manwn4k02c29576',NULL,'model.pt2',99,'53f471d855b9f26d11401fba197dbf1c9b9ec2e908bcad0fa2befca59635ad4b');
INSERT INTO "files" VALUES('1manwn4m9vsxm4w5','1manwn4mjgq5gjgb',NULL,'data.npz',5,'4b8e55b3c09bf0e2fb7262b2553104498f32d91b92edfca813c8629f68e5afa3');
INSERT INTO "files" VALUES('1manwn54788nf3at','1manwn507s253z4n',NULL,'splits/train',2,'aec400e3e65dc09b31513694bc9893b91a8f4eafb8f1d882e5dcd4e141ebff52');
INSERT INTO "files" VALUES('1manwn67y3bpjay7','1manwn5662gcfs57',NULL,'model.pt2',20,'cb95f182a80df363bdd1d270b28018775372fbc2f41ca4413d9a054d0c7699d3');
INSERT INTO "files" VALUES('1manwn67zz6nwmr8','1manwn5662gcfs57',NULL,'recipe.json',21,'4443663f7c60c0221d137957836a4955e312d2432a0fadc2564f270767a0059e');
INSERT INTO "files" VALUES('1manwn67zyer3d74','1manwn5662gcfs57',NULL,'report.json',1118,'da8d84bcd07b594ae8bba3509b1c7326e748632a4fdc4129d6e142257f6addff');
INSERT INTO "files" VALUES('1manwn67zd5btm0f','1manwn5662gcfs57',NULL,'weights.safetensors',22,'11152f044c2942cbfbe0fd54819e50266c092f582b518257ad2bf4e7582f7688');
CREATE TABLE jobs (
	id TEXT NOT NULL, 
	name TEXT NOT NULL, 
	status TEXT NOT NULL, 
	stage TEXT NOT NULL, 
	model_id TEXT NOT NULL, 
	dataset_id TEXT NOT NULL, 
	validation_id TEXT, 
	test_id TEXT, 
	device TEXT, 
	timed_on TEXT, 
	spec TEXT NOT NULL, 
	idempotency_key TEXT, 
	request_sha256 TEXT, 
	created_at DOUBLE NOT NULL, 
	started_at DOUBLE, 
	finished_at DOUBLE, 
	elapsed DOUBLE NOT NULL, 
	clock_at DOUBLE, 
	revision INTEGER NOT NULL, 
	round INTEGER NOT NULL, 
	runs_started INTEGER NOT NULL, 
	runs_ended INTEGER NOT NULL, 
	runs_ranked INTEGER NOT NULL, 
	trials_started INTEGER NOT NULL, 
	trials_finished INTEGER NOT NULL, 
	hardware TEXT, 
	best_run INTEGER, 
	best_task_id TEXT, 
	best TEXT, 
	error TEXT, 
	front TEXT NOT NULL, 
	preparation TEXT, 
	CONSTRAINT pk_jobs PRIMARY KEY (id), 
	CONSTRAINT fk_jobs_dataset_id FOREIGN KEY(dataset_id) REFERENCES uploads (id), 
	CONSTRAINT fk_jobs_model_id FOREIGN KEY(model_id) REFERENCES uploads (id), 
	CONSTRAINT fk_jobs_test_id FOREIGN KEY(test_id) REFERENCES uploads (id), 
	CONSTRAINT fk_jobs_validation_id FOREIGN KEY(validation_id) REFERENCES uploads (id), 
	CONSTRAINT uq_jobs_idempotency_key UNIQUE (idempotency_key)
);
INSERT INTO "jobs" VALUES('1manwn26c6kzbj6k','model.pt2','succeeded','done','1manwn20msy32mm8','1manwn22m6kbbb7x',NULL,NULL,NULL,NULL,'{"goal":{"speedup":null,"macs":null,"params":null,"max_drop":null},"budget":{"trials":2,"minutes":null},"seed":0,"latency":{"runtime":"torch","device":"cpu","batch":1,"threads":1},"cuts":{"sparsity":"structured","criterion":null,"keep":[],"keep_operators":[],"max_ratio":{},"alignment":null,"depth":true,"keep_code":false},"data":{"task":null,"output":null,"classes":"all","label_map":{},"size":null,"resize":null,"mean":null,"std":null,"input_columns":null,"label_column":null,"max_length":null,"box_format":null},"fine_tune":true}',NULL,'2bd306e0d1b310941846c5e3ee2299c2101be1aff23675d5bcea37bbdfa28961',1.79817850695680284504e+09,1.79817850756201291079e+09,1.79817850924460339548e+09,1.46680355072021484375e+00,NULL,24,2,3,3,3,2,2,'Fake CPU',2,'1manwn3zh55fnw1k','{"format_version":1,"trial":0,"goal_met":true,"verified":true,"metric_name":"accuracy","higher_is_better":true,"dense":{"metric":90.0,"metric_interval":null,"macs":1000000,"params":100000,"latency_ms":2.0,"latency_interval":null},"pruned":{"metric":88.65557814847496,"metric_interval":null,"macs":500000,"params":50000,"latency_ms":1.0,"latency_interval":null},"drop":1.3444218515250481,"drop_interval":null,"speedup":2.0,"speedup_interval":[1.9,2.1],"timed_shapes":[],"samples":null,"uniform":null,"sparsity":null,"onnx":null,"spec":{"goal":{"speedup":null,"macs":null,"params":null,"max_drop":null},"budget":{"trials":2,"minutes":null},"seed":0,"latency":{"runtime":"torch","device":"cpu","batch":1,"threads":1},"cuts":{"sparsity":"structured","criterion":null,"keep":[],"keep_operators":[],"max_ratio":{},"alignment":null,"depth":true,"keep_code":false},"data":{"task":null,"output":null,"classes":"all","label_map":{},"size":null,"resize":null,"mean":null,"std":null,"input_columns":null,"label_column":null,"max_length":null,"box_format":null},"fine_tune":true},"hardware":"Fake CPU","versions":{},"warnings":[]}',NULL,'[1,0]','{"model":{"inputs":[{"name":"x","dtype":"float32","shape":["batch",8]}],"outputs":[{"name":"y","dtype":"float32","shape":["batch",2]}],"macs":1000000,"params":100000,"least_macs":1000,"least_params":100,"groups":[{"name":"layer0","width":64,"layers":["layer0"],"macs":1000000,"params":100000,"time_ms":0.1}],"branches":[],"locks":[],"layers":[{"name":"layer0","operator":"linear","width":64,"macs":1000000,"params":100000,"time_ms":0.1,"groups":{"layer0":64}}],"unknown_operators":[],"warnings":[]},"task":"classification","metric_name":"accuracy","higher_is_better":true,"dense":{"metric":90.0,"metric_interval":null,"macs":1000000,"params":100000,"latency_ms":2.0,"latency_interval":null},"hardware":"Fake CPU","samples":{"train":800,"validation":100,"test":100},"sensitivity":{"layer0":1.0},"warnings":[],"seconds":0.0,"space":{}}');
INSERT INTO "jobs" VALUES('1manwn4prgbya051','model.pt2','running','searching','1manwn4k02c29576','1manwn4mjgq5gjgb',NULL,NULL,NULL,NULL,'{"goal":{"speedup":null,"macs":null,"params":null,"max_drop":null},"budget":{"trials":2,"minutes":null},"seed":0,"latency":{"runtime":"torch","device":"cpu","batch":1,"threads":1},"cuts":{"sparsity":"structured","criterion":null,"keep":[],"keep_operators":[],"max_ratio":{},"alignment":null,"depth":true,"keep_code":false},"data":{"task":null,"output":null,"classes":"all","label_map":{},"size":null,"resize":null,"mean":null,"std":null,"input_columns":null,"label_column":null,"max_length":null,"box_format":null},"fine_tune":false}',NULL,'986fc09d33872920783e41f33b16da68f0d5f974af81b360bc5e25e5c6b40c9f',1.79817850952917456623e+09,1.79817850992765283584e+09,NULL,1.41835904121398925781e+00,1.79817851134601187704e+09,12,0,2,1,1,2,1,'Fake CPU',0,'1manwn5662gcfs57','{"format_version":1,"trial":0,"goal_met":true,"verified":false,"metric_name":"accuracy","higher_is_better":true,"dense":{"metric":90.0,"metric_interval":null,"macs":1000000,"params":100000,"latency_ms":2.0,"latency_interval":null},"pruned":{"metric":87.3111562969499,"metric_interval":null,"macs":500000,"params":50000,"latency_ms":1.0,"latency_interval":null},"drop":2.6888437030500962,"drop_interval":null,"speedup":2.0,"speedup_interval":[1.9,2.1],"timed_shapes":[],"samples":null,"uniform":null,"sparsity":null,"onnx":null,"spec":{"goal":{"speedup":null,"macs":null,"params":null,"max_drop":null},"budget":{"trials":2,"minutes":null},"seed":0,"latency":{"runtime":"torch","device":"cpu","batch":1,"threads":1},"cuts":{"sparsity":"structured","criterion":null,"keep":[],"keep_operators":[],"max_ratio":{},"alignment":null,"depth":true,"keep_code":false},"data":{"task":null,"output":null,"classes":"all","label_map":{},"size":null,"resize":null,"mean":null,"std":null,"input_columns":null,"label_column":null,"max_length":null,"box_format":null},"fine_tune":false},"hardware":"Fake CPU","versions":{},"warnings":[]}',NULL,'[0]','{"model":{"inputs":[{"name":"x","dtype":"float32","shape":["batch",8]}],"outputs":[{"name":"y","dtype":"float32","shape":["batch",2]}],"macs":1000000,"params":100000,"least_macs":1000,"least_params":100,"groups":[{"name":"layer0","width":64,"layers":["layer0"],"macs":1000000,"params":100000,"time_ms":0.1}],"branches":[],"locks":[],"layers":[{"name":"layer0","operator":"linear","width":64,"macs":1000000,"params":100000,"time_ms":0.1,"groups":{"layer0":64}}],"unknown_operators":[],"warnings":[]},"task":"classification","metric_name":"accuracy","higher_is_better":true,"dense":{"metric":90.0,"metric_interval":null,"macs":1000000,"params":100000,"latency_ms":2.0,"latency_interval":null},"hardware":"Fake CPU","samples":{"train":800,"validation":100,"test":100},"sensitivity":{"layer0":1.0},"warnings":[],"seconds":0.0,"space":{}}');
CREATE TABLE log_lines (
	job_id TEXT NOT NULL, 
	revision INTEGER NOT NULL, 
	time DOUBLE NOT NULL, 
	text TEXT NOT NULL, 
	CONSTRAINT pk_log_lines PRIMARY KEY (job_id, revision), 
	CONSTRAINT fk_log_lines_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "log_lines" VALUES('1manwn26c6kzbj6k',3,1.79817850761508464811e+09,'Prepared on cpu.');
INSERT INTO "log_lines" VALUES('1manwn26c6kzbj6k',7,1.79817850796241927142e+09,'Trial 0, rung 0, on cpu, in process 11870.');
INSERT INTO "log_lines" VALUES('1manwn26c6kzbj6k',12,1.7981785084058346749e+09,'Trial 1, rung 0, on cpu, in process 11870.');
INSERT INTO "log_lines" VALUES('1manwn26c6kzbj6k',17,1.79817850872666573527e+09,'Trial 0, rung 1, on cpu, in process 11870.');
INSERT INTO "log_lines" VALUES('1manwn26c6kzbj6k',20,1.79817850878581070904e+09,'Verifying trial 0 from its files.');
INSERT INTO "log_lines" VALUES('1manwn26c6kzbj6k',23,1.79817850924460339548e+09,'The job ended: succeeded.');
INSERT INTO "log_lines" VALUES('1manwn4prgbya051',3,1.79817850997658920282e+09,'Prepared on cpu.');
INSERT INTO "log_lines" VALUES('1manwn4prgbya051',7,1.79817851030979251858e+09,'Trial 0, rung 0, on cpu, in process 11897.');
INSERT INTO "log_lines" VALUES('1manwn4prgbya051',12,1.79817851134601187704e+09,'Trial 1, rung 0, on cpu, in process 11897.');
CREATE TABLE logins (
	sha256 TEXT NOT NULL, 
	token_name TEXT NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	CONSTRAINT pk_logins PRIMARY KEY (sha256), 
	CONSTRAINT fk_logins_token_name FOREIGN KEY(token_name) REFERENCES tokens (name) ON DELETE CASCADE
);
CREATE TABLE notifications (
    message_uuid TEXT NOT NULL DEFAULT (hex(randomblob(16))) PRIMARY KEY,
    destination_uuid TEXT NOT NULL,
    topic TEXT,
    message TEXT NOT NULL,
    created_at_epoch_ms INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000), "serialization" TEXT DEFAULT NULL, "consumed" BOOLEAN NOT NULL DEFAULT FALSE, consumed_by_function_id INTEGER,
    FOREIGN KEY (destination_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE "operation_outputs" (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    function_name TEXT NOT NULL DEFAULT '',
    output TEXT,
    error TEXT,
    child_workflow_id TEXT,
    started_at_epoch_ms INTEGER,
    completed_at_epoch_ms INTEGER,
    serialization TEXT,
    application_name TEXT DEFAULT NULL,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    PRIMARY KEY (workflow_uuid, function_id)
);
INSERT INTO "operation_outputs" VALUES('d5d11276-5b51-435f-b2ff-3283aeb0f488',1,'advance','null',NULL,NULL,1798178507244,1798178507290,'portable_json','prunery',1798178507000);
INSERT INTO "operation_outputs" VALUES('eb3c1661-b8d3-447f-a642-bd5e3f2bf3f2',1,'attempt','null',NULL,NULL,1798178507169,1798178507303,'portable_json','prunery',1798178507000);
INSERT INTO "operation_outputs" VALUES('eb3c1661-b8d3-447f-a642-bd5e3f2bf3f2',2,'advance_after','null',NULL,NULL,1798178507326,1798178507356,'portable_json','prunery',1798178507000);
INSERT INTO "operation_outputs" VALUES('6234f07e-76f9-48d4-b340-8c193067aa8e',1,'attempt','null',NULL,NULL,1798178507416,1798178507471,'portable_json','prunery',1798178507000);
INSERT INTO "operation_outputs" VALUES('6234f07e-76f9-48d4-b340-8c193067aa8e',2,'advance_after','null',NULL,NULL,1798178507479,1798178507520,'portable_json','prunery',1798178507000);
INSERT INTO "operation_outputs" VALUES('398647eb-83e1-4d3e-abaf-b6a236efac88',1,'attempt','null',NULL,NULL,1798178507551,1798178507661,'portable_json','prunery',1798178507000);
INSERT INTO "operation_outputs" VALUES('398647eb-83e1-4d3e-abaf-b6a236efac88',2,'advance_after','null',NULL,NULL,1798178507670,1798178507763,'portable_json','prunery',1798178507000);
INSERT INTO "operation_outputs" VALUES('7ccb269d-6e74-4793-bcc9-5065c8272cde',1,'attempt','null',NULL,NULL,1798178507807,1798178508007,'portable_json','prunery',1798178508000);
INSERT INTO "operation_outputs" VALUES('7ccb269d-6e74-4793-bcc9-5065c8272cde',2,'advance_after','null',NULL,NULL,1798178508012,1798178508128,'portable_json','prunery',1798178508000);
INSERT INTO "operation_outputs" VALUES('a64796a3-65a8-4a00-87d4-953a746324fb',1,'advance','null',NULL,NULL,1798178508358,1798178508384,'portable_json','prunery',1798178508000);
INSERT INTO "operation_outputs" VALUES('0469f4a3-9055-4b7e-9bf2-df7654ec628b',1,'attempt','null',NULL,NULL,1798178508266,1798178508439,'portable_json','prunery',1798178508000);
INSERT INTO "operation_outputs" VALUES('0469f4a3-9055-4b7e-9bf2-df7654ec628b',2,'advance_after','null',NULL,NULL,1798178508447,1798178508541,'portable_json','prunery',1798178508000);
INSERT INTO "operation_outputs" VALUES('9f83af5b-3b0e-413b-91dd-4b9274fcd1ca',1,'attempt','null',NULL,NULL,1798178508610,1798178508751,'portable_json','prunery',1798178508000);
INSERT INTO "operation_outputs" VALUES('9f83af5b-3b0e-413b-91dd-4b9274fcd1ca',2,'advance_after','null',NULL,NULL,1798178508763,1798178508804,'portable_json','prunery',1798178508000);
INSERT INTO "operation_outputs" VALUES('42285d09-1856-4386-9405-6b1db386f2f2',1,'attempt','null',NULL,NULL,1798178508864,1798178509322,'portable_json','prunery',1798178509000);
INSERT INTO "operation_outputs" VALUES('42285d09-1856-4386-9405-6b1db386f2f2',2,'advance_after','null',NULL,NULL,1798178509335,1798178509339,'portable_json','prunery',1798178509000);
INSERT INTO "operation_outputs" VALUES('2f97bed0-16ce-445e-a825-165f30b9e28a',1,'attempt','null',NULL,NULL,1798178509490,1798178509590,'portable_json','prunery',1798178509000);
INSERT INTO "operation_outputs" VALUES('2f97bed0-16ce-445e-a825-165f30b9e28a',2,'advance_after','null',NULL,NULL,1798178509599,1798178509611,'portable_json','prunery',1798178509000);
INSERT INTO "operation_outputs" VALUES('9e714181-8111-40d3-85cf-bb4ee7e8a686',1,'advance','null',NULL,NULL,1798178509703,1798178509733,'portable_json','prunery',1798178509000);
INSERT INTO "operation_outputs" VALUES('7623fbc3-cfa5-4e22-a374-182e4154e6b6',1,'attempt','null',NULL,NULL,1798178509727,1798178509771,'portable_json','prunery',1798178509000);
INSERT INTO "operation_outputs" VALUES('7623fbc3-cfa5-4e22-a374-182e4154e6b6',2,'advance_after','null',NULL,NULL,1798178509815,1798178509851,'portable_json','prunery',1798178509000);
INSERT INTO "operation_outputs" VALUES('a8fd35a1-ed28-4a04-bbfc-d7098375f7ef',1,'attempt','null',NULL,NULL,1798178509913,1798178510003,'portable_json','prunery',1798178510000);
INSERT INTO "operation_outputs" VALUES('a8fd35a1-ed28-4a04-bbfc-d7098375f7ef',2,'advance_after','null',NULL,NULL,1798178510011,1798178510043,'portable_json','prunery',1798178510000);
INSERT INTO "operation_outputs" VALUES('2773f37f-86e9-4f1d-ab01-417d197be470',1,'attempt','null',NULL,NULL,1798178510080,1798178511127,'portable_json','prunery',1798178511000);
INSERT INTO "operation_outputs" VALUES('2773f37f-86e9-4f1d-ab01-417d197be470',2,'advance_after','null',NULL,NULL,1798178511130,1798178511147,'portable_json','prunery',1798178511000);
CREATE TABLE queues (
    queue_id TEXT PRIMARY KEY DEFAULT (hex(randomblob(16))),
    name TEXT NOT NULL UNIQUE,
    concurrency INTEGER,
    worker_concurrency INTEGER,
    rate_limit_max INTEGER,
    rate_limit_period_sec REAL,
    priority_enabled BOOLEAN NOT NULL DEFAULT FALSE,
    partition_queue BOOLEAN NOT NULL DEFAULT FALSE,
    polling_interval_sec REAL NOT NULL DEFAULT 1.0,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
, "application_name" TEXT DEFAULT NULL, "partition_concurrency" INTEGER DEFAULT NULL, "partition_worker_concurrency" INTEGER DEFAULT NULL, "partition_rate_limit_max" INTEGER DEFAULT NULL, "partition_rate_limit_period_sec" REAL DEFAULT NULL);
INSERT INTO "queues" VALUES('95CB6479E967AD702E076E15E90FD730','jobs',NULL,4,NULL,NULL,1,0,0.25,1798178506000,1798178506544,'prunery',NULL,NULL,NULL,NULL);
INSERT INTO "queues" VALUES('8734F2CC29AFDA943A4CD352E7826118','cpu-5faa0a96bd49',NULL,1,NULL,NULL,1,0,0.25,1798178506000,1798178506563,'prunery',NULL,NULL,NULL,NULL);
CREATE TABLE streams (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    "offset" INTEGER NOT NULL, function_id INTEGER NOT NULL DEFAULT 0, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key, "offset"),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE tasks (
	id TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	status TEXT NOT NULL, 
	upload_id TEXT, 
	job_id TEXT, 
	run INTEGER, 
	trial INTEGER, 
	needs TEXT NOT NULL, 
	queue TEXT, 
	workflow_id TEXT, 
	worker_id TEXT, 
	attempt INTEGER NOT NULL, 
	failures INTEGER NOT NULL, 
	"order" TEXT, 
	outcome TEXT, 
	report TEXT, 
	error TEXT, 
	CONSTRAINT pk_tasks PRIMARY KEY (id), 
	CONSTRAINT fk_tasks_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE, 
	CONSTRAINT fk_tasks_upload_id FOREIGN KEY(upload_id) REFERENCES uploads (id) ON DELETE CASCADE
);
INSERT INTO "tasks" VALUES('1manwn20pgerqed4','analyse','succeeded','1manwn20msy32mm8',NULL,NULL,NULL,'{"device":null,"latency_device":null,"latency_hardware":null}','cpu-5faa0a96bd49','eb3c1661-b8d3-447f-a642-bd5e3f2bf3f2','1manwn1rmtdt83r4',1,0,NULL,NULL,NULL,NULL);
INSERT INTO "tasks" VALUES('1manwn22n04svq26','analyse','succeeded','1manwn22m6kbbb7x',NULL,NULL,NULL,'{"device":null,"latency_device":null,"latency_hardware":null}','cpu-5faa0a96bd49','6234f07e-76f9-48d4-b340-8c193067aa8e','1manwn1rmtdt83r4',1,0,NULL,NULL,NULL,NULL);
INSERT INTO "tasks" VALUES('1manwn2q74nrx0pn','prepare','succeeded',NULL,'1manwn26c6kzbj6k',NULL,NULL,'{"device":null,"latency_device":"cpu","latency_hardware":null}','cpu-5faa0a96bd49','398647eb-83e1-4d3e-abaf-b6a236efac88','1manwn1rmtdt83r4',1,0,NULL,NULL,NULL,NULL);
INSERT INTO "tasks" VALUES('1manwn2xv3jnkn2x','run','succeeded',NULL,'1manwn26c6kzbj6k',0,0,'{"device":null,"latency_device":"cpu","latency_hardware":"Fake CPU"}','cpu-5faa0a96bd49','7ccb269d-6e74-4793-bcc9-5065c8272cde','1manwn1rmtdt83r4',1,0,'{"index":0,"trial":0,"rung":0,"origin":"uniform","widths":{"layer0":32},"ratios":{"layer0":0.5},"dropped":[],"timed":true,"previous":null,"seconds":null,"steps":null,"notes":{}}','{"metric":87.3111562969499,"drop":2.6888437030500962,"drop_bound":3.1888437030500962,"divergence":0.7791667565307366,"macs":500000,"params":50000,"timing":{"latency_ms":1.0,"latency_interval":[0.95,1.05],"dense_latency_ms":2.0,"speedup":2.0,"speedup_interval":[1.9,2.1],"hardware":"Fake CPU"},"curve":[],"has_files":false,"seconds":0.021365743000387738,"lock_wait_seconds":0}','{"format_version":1,"trial":0,"goal_met":true,"verified":false,"metric_name":"accuracy","higher_is_better":true,"dense":{"metric":90.0,"metric_interval":null,"macs":1000000,"params":100000,"latency_ms":2.0,"latency_interval":null},"pruned":{"metric":87.3111562969499,"metric_interval":null,"macs":500000,"params":50000,"latency_ms":1.0,"latency_interval":null},"drop":2.6888437030500962,"drop_interval":null,"speedup":2.0,"speedup_interval":[1.9,2.1],"timed_shapes":[],"samples":null,"uniform":null,"sparsity":null,"onnx":null,"spec":{"goal":{"speedup":null,"macs":null,"params":null,"max_drop":null},"budget":{"trials":2,"minutes":null},"seed":0,"latency":{"runtime":"torch","device":"cpu","batch":1,"threads":1},"cuts":{"sparsity":"structured","criterion":null,"keep":[],"keep_operators":[],"max_ratio":{},"alignment":null,"depth":true,"keep_code":false},"data":{"task":null,"output":null,"classes":"all","label_map":{},"size":null,"resize":null,"mean":null,"std":null,"input_columns":null,"label_column":null,"max_length":null,"box_format":null},"fine_tune":true},"hardware":"Fake CPU","versions":{},"warnings":[]}',NULL);
INSERT INTO "tasks" VALUES('1manwn39qgz733sa','run','succeeded',NULL,'1manwn26c6kzbj6k',1,1,'{"device":null,"latency_device":"cpu","latency_hardware":"Fake CPU"}','cpu-5faa0a96bd49','0469f4a3-9055-4b7e-9bf2-df7654ec628b','1manwn1rmtdt83r4',1,0,'{"index":1,"trial":1,"rung":0,"origin":"optuna","widths":{"layer0":16},"ratios":{"layer0":0.75},"dropped":[],"timed":true,"previous":null,"seconds":null,"steps":null,"notes":{}}','{"metric":87.1453609014942,"drop":2.8546390985058054,"drop_bound":3.3546390985058054,"divergence":0.988359205326845,"macs":250000,"params":25000,"timing":{"latency_ms":0.5,"latency_interval":[0.475,0.525],"dense_latency_ms":2.0,"speedup":4.0,"speedup_interval":[3.8,4.2],"hardware":"Fake CPU"},"curve":[],"has_files":true,"seconds":0.020959936000053858,"lock_wait_seconds":0}','{"format_version":1,"trial":1,"goal_met":true,"verified":false,"metric_name":"accuracy","higher_is_better":true,"dense":{"metric":90.0,"metric_interval":null,"macs":1000000,"params":100000,"latency_ms":2.0,"latency_interval":null},"pruned":{"metric":87.1453609014942,"metric_interval":null,"macs":250000,"params":25000,"latency_ms":0.5,"latency_interval":null},"drop":2.8546390985058054,"drop_interval":null,"speedup":4.0,"speedup_interval":[3.8,4.2],"timed_shapes":[],"samples":null,"uniform":null,"sparsity":null,"onnx":null,"spec":{"goal":{"speedup":null,"macs":null,"params":null,"max_drop":null},"budget":{"trials":2,"minutes":null},"seed":0,"latency":{"runtime":"torch","device":"cpu","batch":1,"threads":1},"cuts":{"sparsity":"structured","criterion":null,"keep":[],"keep_operators":[],"max_ratio":{},"alignment":null,"depth":true,"keep_code":false},"data":{"task":null,"output":null,"classes":"all","label_map":{},"size":null,"resize":null,"mean":null,"std":null,"input_columns":null,"label_column":null,"max_length":null,"box_format":null},"fine_tune":true},"hardware":"Fake CPU","versions":{},"warnings":[]}',NULL);
INSERT INTO "tasks" VALUES('1manwn3nq8mh2w8x','run','succeeded',NULL,'1manwn26c6kzbj6k',2,0,'{"device":null,"latency_device":null,"latency_hardware":null}','cpu-5faa0a96bd49','9f83af5b-3b0e-413b-91dd-4b9274fcd1ca','1manwn1rmtdt83r4',1,0,'{"index":2,"trial":0,"rung":1,"origin":"uniform","widths":{"layer0":32},"ratios":{"layer0":0.5},"dropped":[],"timed":false,"previous":0,"seconds":null,"steps":null,"notes":{}}','{"metric":88.65557814847496,"drop":1.3444218515250481,"drop_bound":1.8444218515250481,"divergence":0.563068252025001,"macs":500000,"params":50000,"timing":null,"curve":[],"has_files":true,"seconds":0.02086548599982052,"lock_wait_seconds":0}','{"format_version":1,"trial":0,"goal_met":true,"verified":false,"metric_name":"accuracy","higher_is_better":true,"dense":{"metric":90.0,"metric_interval":null,"macs":1000000,"params":100000,"latency_ms":2.0,"latency_interval":null},"pruned":{"metric":88.65557814847496,"metric_interval":null,"macs":500000,"params":50000,"latency_ms":1.0,"latency_interval":null},"drop":1.3444218515250481,"drop_interval":null,"speedup":2.0,"speedup_interval":[1.9,2.1],"timed_shapes":[],"samples":null,"uniform":null,"sparsity":null,"onnx":null,"spec":{"goal":{"speedup":null,"macs":null,"params":null,"max_drop":null},"budget":{"trials":2,"minutes":null},"seed":0,"latency":{"runtime":"torch","device":"cpu","batch":1,"threads":1},"cuts":{"sparsity":"structured","criterion":null,"keep":[],"keep_operators":[],"max_ratio":{},"alignment":null,"depth":true,"keep_code":false},"data":{"task":null,"output":null,"classes":"all","label_map":{},"size":null,"resize":null,"mean":null,"std":null,"input_columns":null,"label_column":null,"max_length":null,"box_format":null},"fine_tune":true},"hardware":"Fake CPU","versions":{},"warnings":[]}',NULL);
INSERT INTO "tasks" VALUES('1manwn3zh55fnw1k','verify','succeeded',NULL,'1manwn26c6kzbj6k',NULL,NULL,'{"device":null,"latency_device":"cpu","latency_hardware":"Fake CPU"}','cpu-5faa0a96bd49','42285d09-1856-4386-9405-6b1db386f2f2','1manwn1rmtdt83r4',1,0,'{"winner":2}',NULL,NULL,NULL);
INSERT INTO "tasks" VALUES('1manwn4k0n0cyg4t','analyse','succeeded','1manwn4k02c29576',NULL,NULL,NULL,'{"device":null,"latency_device":null,"latency_hardware":null}','cpu-5faa0a96bd49','2f97bed0-16ce-445e-a825-165f30b9e28a','1manwn1rmtdt83r4',1,0,NULL,NULL,NULL,NULL);
INSERT INTO "tasks" VALUES('1manwn4mrdyz1arg','analyse','succeeded','1manwn4mjgq5gjgb',NULL,NULL,NULL,'{"device":null,"latency_device":null,"latency_hardware":null}','cpu-5faa0a96bd49','7623fbc3-cfa5-4e22-a374-182e4154e6b6','1manwn1rmtdt83r4',1,0,NULL,NULL,NULL,NULL);
INSERT INTO "tasks" VALUES('1manwn507s253z4n','prepare','succeeded',NULL,'1manwn4prgbya051',NULL,NULL,'{"device":null,"latency_device":"cpu","latency_hardware":null}','cpu-5faa0a96bd49','a8fd35a1-ed28-4a04-bbfc-d7098375f7ef','1manwn1rmtdt83r4',1,0,NULL,NULL,NULL,NULL);
INSERT INTO "tasks" VALUES('1manwn5662gcfs57','run','succeeded',NULL,'1manwn4prgbya051',0,0,'{"device":null,"latency_device":"cpu","latency_hardware":"Fake CPU"}','cpu-5faa0a96bd49','2773f37f-86e9-4f1d-ab01-417d197be470','1manwn1rmtdt83r4',1,0,'{"index":0,"trial":0,"rung":0,"origin":"uniform","widths":{"layer0":32},"ratios":{"layer0":0.5},"dropped":[],"timed":true,"previous":null,"seconds":null,"steps":null,"notes":{}}','{"metric":87.3111562969499,"drop":2.6888437030500962,"drop_bound":3.1888437030500962,"divergence":0.18944382907748292,"macs":500000,"params":50000,"timing":{"latency_ms":1.0,"latency_interval":[0.95,1.05],"dense_latency_ms":2.0,"speedup":2.0,"speedup_interval":[1.9,2.1],"hardware":"Fake CPU"},"curve":[],"has_files":true,"seconds":1.0015377230001832,"lock_wait_seconds":0}','{"format_version":1,"trial":0,"goal_met":true,"verified":false,"metric_name":"accuracy","higher_is_better":true,"dense":{"metric":90.0,"metric_interval":null,"macs":1000000,"params":100000,"latency_ms":2.0,"latency_interval":null},"pruned":{"metric":87.3111562969499,"metric_interval":null,"macs":500000,"params":50000,"latency_ms":1.0,"latency_interval":null},"drop":2.6888437030500962,"drop_interval":null,"speedup":2.0,"speedup_interval":[1.9,2.1],"timed_shapes":[],"samples":null,"uniform":null,"sparsity":null,"onnx":null,"spec":{"goal":{"speedup":null,"macs":null,"params":null,"max_drop":null},"budget":{"trials":2,"minutes":null},"seed":0,"latency":{"runtime":"torch","device":"cpu","batch":1,"threads":1},"cuts":{"sparsity":"structured","criterion":null,"keep":[],"keep_operators":[],"max_ratio":{},"alignment":null,"depth":true,"keep_code":false},"data":{"task":null,"output":null,"classes":"all","label_map":{},"size":null,"resize":null,"mean":null,"std":null,"input_columns":null,"label_column":null,"max_length":null,"box_format":null},"fine_tune":false},"hardware":"Fake CPU","versions":{},"warnings":[]}',NULL);
INSERT INTO "tasks" VALUES('1manwn692c63frq5','run','running',NULL,'1manwn4prgbya051',1,1,'{"device":null,"latency_device":"cpu","latency_hardware":"Fake CPU"}','cpu-5faa0a96bd49','01771e8a-66e4-42d7-ae8e-07d082f72c07','1manwn1rmtdt83r4',1,0,'{"index":1,"trial":1,"rung":0,"origin":"optuna","widths":{"layer0":16},"ratios":{"layer0":0.75},"dropped":[],"timed":true,"previous":null,"seconds":null,"steps":null,"notes":{}}',NULL,NULL,NULL);
CREATE TABLE tokens (
	name TEXT NOT NULL, 
	sha256 TEXT NOT NULL, 
	read_only BOOLEAN NOT NULL, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_tokens PRIMARY KEY (name), 
	CONSTRAINT uq_tokens_sha256 UNIQUE (sha256)
);
INSERT INTO "tokens" VALUES('stored','193a3072fa844da6bd5a296819b383dddaa88fca2b64532f1f47e562bcb7393f',0,1.79817850391735482209e+09);
CREATE TABLE trials (
	job_id TEXT NOT NULL, 
	number INTEGER NOT NULL, 
	revision INTEGER NOT NULL, 
	task_id TEXT, 
	finished_at DOUBLE, 
	elapsed DOUBLE, 
	lock_wait DOUBLE NOT NULL, 
	figures TEXT NOT NULL, 
	detail TEXT NOT NULL, 
	CONSTRAINT pk_trials PRIMARY KEY (job_id, number), 
	CONSTRAINT fk_trials_job_id FOREIGN KEY(job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
INSERT INTO "trials" VALUES('1manwn26c6kzbj6k',0,22,'1manwn3nq8mh2w8x',1.79817850872666573527e+09,9.488658905029296875e-01,0.0,'{"number":0,"status":"succeeded","rung":1,"origin":"uniform","dropped":[],"run":2,"metric":88.65557814847496,"drop":1.3444218515250481,"divergence":0.563068252025001,"macs":500000,"params":50000,"latency_ms":1.0,"speedup":2.0,"timing":{"latency_ms":1.0,"latency_interval":[0.95,1.05],"dense_latency_ms":2.0,"speedup":2.0,"speedup_interval":[1.9,2.1],"hardware":"Fake CPU"},"goal_met":true,"seconds":0.04223122900020826,"error":null,"results":[{"rung":0,"metric":87.3111562969499,"drop":2.6888437030500962,"speedup":2.0,"goal_met":true,"elapsed_seconds":0.4004063606262207},{"rung":1,"metric":88.65557814847496,"drop":1.3444218515250481,"speedup":2.0,"goal_met":true,"elapsed_seconds":0.9488658905029297}]}','{"ratios":{"layer0":0.5},"widths":{"layer0":32},"curve":[]}');
INSERT INTO "trials" VALUES('1manwn26c6kzbj6k',1,13,'1manwn39qgz733sa',1.7981785084058346749e+09,8.43821763992309570312e-01,0.0,'{"number":1,"status":"succeeded","rung":0,"origin":"optuna","dropped":[],"run":1,"metric":87.1453609014942,"drop":2.8546390985058054,"divergence":0.988359205326845,"macs":250000,"params":25000,"latency_ms":0.5,"speedup":4.0,"timing":{"latency_ms":0.5,"latency_interval":[0.475,0.525],"dense_latency_ms":2.0,"speedup":4.0,"speedup_interval":[3.8,4.2],"hardware":"Fake CPU"},"goal_met":true,"seconds":0.020959936000053858,"error":null,"results":[{"rung":0,"metric":87.1453609014942,"drop":2.8546390985058054,"speedup":4.0,"goal_met":true,"elapsed_seconds":0.8438217639923096}]}','{"ratios":{"layer0":0.75},"widths":{"layer0":16},"curve":[]}');
INSERT INTO "trials" VALUES('1manwn4prgbya051',0,8,'1manwn5662gcfs57',1.79817851112082958218e+09,1.19317674636840820312e+00,0.0,'{"number":0,"status":"succeeded","rung":0,"origin":"uniform","dropped":[],"run":0,"metric":87.3111562969499,"drop":2.6888437030500962,"divergence":0.18944382907748292,"macs":500000,"params":50000,"latency_ms":1.0,"speedup":2.0,"timing":{"latency_ms":1.0,"latency_interval":[0.95,1.05],"dense_latency_ms":2.0,"speedup":2.0,"speedup_interval":[1.9,2.1],"hardware":"Fake CPU"},"goal_met":true,"seconds":1.0015377230001832,"error":null,"results":[{"rung":0,"metric":87.3111562969499,"drop":2.6888437030500962,"speedup":2.0,"goal_met":true,"elapsed_seconds":1.1931767463684082}]}','{"ratios":{"layer0":0.5},"widths":{"layer0":32},"curve":[]}');
INSERT INTO "trials" VALUES('1manwn4prgbya051',1,11,NULL,NULL,NULL,0.0,'{"number":1,"status":"running","rung":0,"origin":"optuna","dropped":[],"run":null,"metric":null,"drop":null,"divergence":null,"macs":null,"params":null,"latency_ms":null,"speedup":null,"timing":null,"goal_met":null,"seconds":0,"error":null,"results":[]}','{"ratios":{"layer0":0.75},"widths":{"layer0":16},"curve":[]}');
CREATE TABLE uploads (
	id TEXT NOT NULL, 
	kind TEXT NOT NULL, 
	name TEXT NOT NULL, 
	status TEXT NOT NULL, 
	size BIGINT, 
	sha256 TEXT, 
	created_at DOUBLE NOT NULL, 
	summary TEXT, 
	error TEXT, 
	CONSTRAINT pk_uploads PRIMARY KEY (id)
);
INSERT INTO "uploads" VALUES('1manwn20msy32mm8','model','model.pt2','ready',100,'dde6f77c73a13fcf8b6d378adf548dd0e910742cb966ed5e59b5d11d0a598d56',1.79817850677230119701e+09,'{"inputs":[{"name":"x","dtype":"float32","shape":["batch",8]}],"outputs":[{"name":"y","dtype":"float32","shape":["batch",2]}],"macs":1000000,"params":100000,"least_macs":1000,"least_params":100,"groups":[{"name":"layer0","width":64,"layers":["layer0"],"macs":1000000,"params":100000,"time_ms":0.1}],"branches":[],"locks":[],"layers":[{"name":"layer0","operator":"linear","width":64,"macs":1000000,"params":100000,"time_ms":0.1,"groups":{"layer0":64}}],"unknown_operators":[],"warnings":[]}',NULL);
INSERT INTO "uploads" VALUES('1manwn22m6kbbb7x','dataset','data.npz','ready',5,'4b8e55b3c09bf0e2fb7262b2553104498f32d91b92edfca813c8629f68e5afa3',1.79817850683650445938e+09,'{"name":"data.npz","bytes":5}',NULL);
INSERT INTO "uploads" VALUES('1manwn4k02c29576','model','model.pt2','ready',99,'53f471d855b9f26d11401fba197dbf1c9b9ec2e908bcad0fa2befca59635ad4b',1.7981785094081964493e+09,'{"inputs":[{"name":"x","dtype":"float32","shape":["batch",8]}],"outputs":[{"name":"y","dtype":"float32","shape":["batch",2]}],"macs":1000000,"params":100000,"least_macs":1000,"least_params":100,"groups":[{"name":"layer0","width":64,"layers":["layer0"],"macs":1000000,"params":100000,"time_ms":0.1}],"branches":[],"locks":[],"layers":[{"name":"layer0","operator":"linear","width":64,"macs":1000000,"params":100000,"time_ms":0.1,"groups":{"layer0":64}}],"unknown_operators":[],"warnings":[]}',NULL);
INSERT INTO "uploads" VALUES('1manwn4mjgq5gjgb','dataset','data.npz','ready',5,'4b8e55b3c09bf0e2fb7262b2553104498f32d91b92edfca813c8629f68e5afa3',1.7981785094589440823e+09,'{"name":"data.npz","bytes":5}',NULL);
CREATE TABLE workers (
	id TEXT NOT NULL, 
	host TEXT NOT NULL, 
	pid_space TEXT NOT NULL, 
	pid INTEGER NOT NULL, 
	device TEXT NOT NULL, 
	hardware TEXT NOT NULL, 
	queue TEXT NOT NULL, 
	started_at DOUBLE NOT NULL, 
	seen_at DOUBLE NOT NULL, 
	lost_at DOUBLE NOT NULL, 
	CONSTRAINT pk_workers PRIMARY KEY (id)
);
CREATE TABLE workflow_events (
    workflow_uuid TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid) 
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_events_history (
    workflow_uuid TEXT NOT NULL,
    function_id INTEGER NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL, "serialization" TEXT DEFAULT NULL,
    PRIMARY KEY (workflow_uuid, function_id, key),
    FOREIGN KEY (workflow_uuid) REFERENCES workflow_status(workflow_uuid)
        ON UPDATE CASCADE ON DELETE CASCADE
);
CREATE TABLE workflow_input (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    inputs TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_input" VALUES('eb3c1661-b8d3-447f-a642-bd5e3f2bf3f2','{"namedArgs":{},"positionalArgs":["1manwn20pgerqed4"]}',1798178506000);
INSERT INTO "workflow_input" VALUES('6234f07e-76f9-48d4-b340-8c193067aa8e','{"namedArgs":{},"positionalArgs":["1manwn22n04svq26"]}',1798178506000);
INSERT INTO "workflow_input" VALUES('d5d11276-5b51-435f-b2ff-3283aeb0f488','{"namedArgs":{},"positionalArgs":["1manwn26c6kzbj6k"]}',1798178506000);
INSERT INTO "workflow_input" VALUES('398647eb-83e1-4d3e-abaf-b6a236efac88','{"namedArgs":{},"positionalArgs":["1manwn2q74nrx0pn"]}',1798178507000);
INSERT INTO "workflow_input" VALUES('7ccb269d-6e74-4793-bcc9-5065c8272cde','{"namedArgs":{},"positionalArgs":["1manwn2xv3jnkn2x"]}',1798178507000);
INSERT INTO "workflow_input" VALUES('0469f4a3-9055-4b7e-9bf2-df7654ec628b','{"namedArgs":{},"positionalArgs":["1manwn39qgz733sa"]}',1798178508000);
INSERT INTO "workflow_input" VALUES('a64796a3-65a8-4a00-87d4-953a746324fb','{"namedArgs":{},"positionalArgs":["1manwn26c6kzbj6k"]}',1798178508000);
INSERT INTO "workflow_input" VALUES('9f83af5b-3b0e-413b-91dd-4b9274fcd1ca','{"namedArgs":{},"positionalArgs":["1manwn3nq8mh2w8x"]}',1798178508000);
INSERT INTO "workflow_input" VALUES('42285d09-1856-4386-9405-6b1db386f2f2','{"namedArgs":{},"positionalArgs":["1manwn3zh55fnw1k"]}',1798178508000);
INSERT INTO "workflow_input" VALUES('2f97bed0-16ce-445e-a825-165f30b9e28a','{"namedArgs":{},"positionalArgs":["1manwn4k0n0cyg4t"]}',1798178509000);
INSERT INTO "workflow_input" VALUES('7623fbc3-cfa5-4e22-a374-182e4154e6b6','{"namedArgs":{},"positionalArgs":["1manwn4mrdyz1arg"]}',1798178509000);
INSERT INTO "workflow_input" VALUES('9e714181-8111-40d3-85cf-bb4ee7e8a686','{"namedArgs":{},"positionalArgs":["1manwn4prgbya051"]}',1798178509000);
INSERT INTO "workflow_input" VALUES('a8fd35a1-ed28-4a04-bbfc-d7098375f7ef','{"namedArgs":{},"positionalArgs":["1manwn507s253z4n"]}',1798178509000);
INSERT INTO "workflow_input" VALUES('2773f37f-86e9-4f1d-ab01-417d197be470','{"namedArgs":{},"positionalArgs":["1manwn5662gcfs57"]}',1798178510000);
INSERT INTO "workflow_input" VALUES('01771e8a-66e4-42d7-ae8e-07d082f72c07','{"namedArgs":{},"positionalArgs":["1manwn692c63frq5"]}',1798178511000);
CREATE TABLE workflow_output (
    workflow_uuid TEXT NOT NULL PRIMARY KEY,
    output TEXT,
    error TEXT,
    retention_timestamp INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000)
);
INSERT INTO "workflow_output" VALUES('d5d11276-5b51-435f-b2ff-3283aeb0f488','null',NULL,1798178507000);
INSERT INTO "workflow_output" VALUES('eb3c1661-b8d3-447f-a642-bd5e3f2bf3f2','null',NULL,1798178507000);
INSERT INTO "workflow_output" VALUES('6234f07e-76f9-48d4-b340-8c193067aa8e','null',NULL,1798178507000);
INSERT INTO "workflow_output" VALUES('398647eb-83e1-4d3e-abaf-b6a236efac88','null',NULL,1798178507000);
INSERT INTO "workflow_output" VALUES('7ccb269d-6e74-4793-bcc9-5065c8272cde','null',NULL,1798178508000);
INSERT INTO "workflow_output" VALUES('a64796a3-65a8-4a00-87d4-953a746324fb','null',NULL,1798178508000);
INSERT INTO "workflow_output" VALUES('0469f4a3-9055-4b7e-9bf2-df7654ec628b','null',NULL,1798178508000);
INSERT INTO "workflow_output" VALUES('9f83af5b-3b0e-413b-91dd-4b9274fcd1ca','null',NULL,1798178508000);
INSERT INTO "workflow_output" VALUES('42285d09-1856-4386-9405-6b1db386f2f2','null',NULL,1798178509000);
INSERT INTO "workflow_output" VALUES('2f97bed0-16ce-445e-a825-165f30b9e28a','null',NULL,1798178509000);
INSERT INTO "workflow_output" VALUES('9e714181-8111-40d3-85cf-bb4ee7e8a686','null',NULL,1798178509000);
INSERT INTO "workflow_output" VALUES('7623fbc3-cfa5-4e22-a374-182e4154e6b6','null',NULL,1798178509000);
INSERT INTO "workflow_output" VALUES('a8fd35a1-ed28-4a04-bbfc-d7098375f7ef','null',NULL,1798178510000);
INSERT INTO "workflow_output" VALUES('2773f37f-86e9-4f1d-ab01-417d197be470','null',NULL,1798178511000);
CREATE TABLE workflow_schedules (
    schedule_id TEXT PRIMARY KEY,
    schedule_name TEXT NOT NULL UNIQUE,
    workflow_name TEXT NOT NULL,
    workflow_class_name TEXT,
    schedule TEXT NOT NULL,
    status TEXT NOT NULL DEFAULT 'ACTIVE',
    context TEXT NOT NULL
, "last_fired_at" TEXT DEFAULT NULL, "automatic_backfill" BOOLEAN NOT NULL DEFAULT FALSE, "cron_timezone" TEXT DEFAULT NULL, "queue_name" TEXT DEFAULT NULL, "application_name" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL, "queue_partition_key" TEXT DEFAULT NULL);
CREATE TABLE workflow_status (
    workflow_uuid TEXT PRIMARY KEY,
    status TEXT,
    name TEXT,
    authenticated_user TEXT,
    assumed_role TEXT,
    authenticated_roles TEXT,
    request TEXT,
    output TEXT,
    error TEXT,
    executor_id TEXT,
    created_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    updated_at INTEGER NOT NULL DEFAULT (strftime('%s','now') * 1000),
    application_version TEXT,
    application_id TEXT,
    class_name TEXT DEFAULT NULL,
    config_name TEXT DEFAULT NULL,
    recovery_attempts INTEGER DEFAULT 0,
    queue_name TEXT,
    workflow_timeout_ms INTEGER,
    workflow_deadline_epoch_ms INTEGER,
    inputs TEXT,
    started_at_epoch_ms INTEGER,
    deduplication_id TEXT,
    priority INTEGER NOT NULL DEFAULT 0
, queue_partition_key TEXT, forked_from TEXT, "owner_xid" TEXT DEFAULT NULL, "parent_workflow_id" TEXT DEFAULT NULL, "serialization" TEXT DEFAULT NULL, "delay_until_epoch_ms" BIGINT DEFAULT NULL, "was_forked_from" BOOLEAN NOT NULL DEFAULT FALSE, "rate_limited" BOOLEAN NOT NULL DEFAULT FALSE, "completed_at" BIGINT, "attributes" TEXT, "schedule_name" TEXT, "debounce_deadline_epoch_ms" BIGINT DEFAULT NULL, "is_debounced" BOOLEAN NOT NULL DEFAULT FALSE, "application_name" TEXT DEFAULT NULL, "creator_xid" TEXT DEFAULT NULL, "suspend_key" TEXT DEFAULT NULL, "archive_pending" BOOLEAN DEFAULT NULL, "result_waiter_ids" TEXT DEFAULT NULL, "object_name" TEXT DEFAULT NULL, "object_id" TEXT DEFAULT NULL);
INSERT INTO "workflow_status" VALUES('eb3c1661-b8d3-447f-a642-bd5e3f2bf3f2','SUCCESS','run_task',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178506000,1798178507000,'1',NULL,NULL,NULL,1,'cpu-5faa0a96bd49',NULL,NULL,NULL,1798178507000,NULL,1,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178507000,'null',NULL,NULL,0,'prunery','ed1b836c-70d5-4371-b721-aad0734241ff',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('6234f07e-76f9-48d4-b340-8c193067aa8e','SUCCESS','run_task',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178506000,1798178507000,'1',NULL,NULL,NULL,1,'cpu-5faa0a96bd49',NULL,NULL,NULL,1798178507000,NULL,1,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178507000,'null',NULL,NULL,0,'prunery','c1739d7a-ab5e-427e-9319-91707f8cc92c',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('d5d11276-5b51-435f-b2ff-3283aeb0f488','SUCCESS','advance_job',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178506000,1798178507000,'1',NULL,NULL,NULL,1,'jobs',NULL,NULL,NULL,1798178507000,NULL,1,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178507000,'null',NULL,NULL,0,'prunery','5570d6a8-bf3b-40b4-b8e1-709612f8055a',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('398647eb-83e1-4d3e-abaf-b6a236efac88','SUCCESS','run_task',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178507000,1798178507000,'1',NULL,NULL,NULL,1,'cpu-5faa0a96bd49',NULL,NULL,NULL,1798178507000,NULL,2,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178507000,'null',NULL,NULL,0,'prunery','75190532-c5c7-4cb0-ab2b-f20b2a0dc981',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('7ccb269d-6e74-4793-bcc9-5065c8272cde','SUCCESS','run_task',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178507000,1798178508000,'1',NULL,NULL,NULL,1,'cpu-5faa0a96bd49',NULL,NULL,NULL,1798178507000,NULL,2,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178508000,'null',NULL,NULL,0,'prunery','b7197aab-1074-44f5-92c7-38329aea0354',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('0469f4a3-9055-4b7e-9bf2-df7654ec628b','SUCCESS','run_task',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178508000,1798178508000,'1',NULL,NULL,NULL,1,'cpu-5faa0a96bd49',NULL,NULL,NULL,1798178508000,NULL,2,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178508000,'null',NULL,NULL,0,'prunery','e5110f17-5df9-4d5c-bc3f-11e0fbac1e98',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('a64796a3-65a8-4a00-87d4-953a746324fb','SUCCESS','advance_job',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178508000,1798178508000,'1',NULL,NULL,NULL,1,'jobs',NULL,NULL,NULL,1798178508000,NULL,1,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178508000,'null',NULL,NULL,0,'prunery','7d0f8ed7-6965-4341-8ba2-5caaa9b30ff4',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('9f83af5b-3b0e-413b-91dd-4b9274fcd1ca','SUCCESS','run_task',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178508000,1798178508000,'1',NULL,NULL,NULL,1,'cpu-5faa0a96bd49',NULL,NULL,NULL,1798178508000,NULL,2,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178508000,'null',NULL,NULL,0,'prunery','68b30286-7947-499b-8454-d7557da35d5c',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('42285d09-1856-4386-9405-6b1db386f2f2','SUCCESS','run_task',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178508000,1798178509000,'1',NULL,NULL,NULL,1,'cpu-5faa0a96bd49',NULL,NULL,NULL,1798178508000,NULL,1,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178509000,'null',NULL,NULL,0,'prunery','11b92265-dc02-4d76-bb27-5b1558394ae0',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('2f97bed0-16ce-445e-a825-165f30b9e28a','SUCCESS','run_task',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178509000,1798178509000,'1',NULL,NULL,NULL,1,'cpu-5faa0a96bd49',NULL,NULL,NULL,1798178509000,NULL,1,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178509000,'null',NULL,NULL,0,'prunery','a5cf9f0b-6519-43f4-8f54-6ca7e300ca30',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('7623fbc3-cfa5-4e22-a374-182e4154e6b6','SUCCESS','run_task',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178509000,1798178509000,'1',NULL,NULL,NULL,1,'cpu-5faa0a96bd49',NULL,NULL,NULL,1798178509000,NULL,1,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178509000,'null',NULL,NULL,0,'prunery','ef88f180-dc0a-4c7b-ade6-557731d56dfa',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('9e714181-8111-40d3-85cf-bb4ee7e8a686','SUCCESS','advance_job',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178509000,1798178509000,'1',NULL,NULL,NULL,1,'jobs',NULL,NULL,NULL,1798178509000,NULL,1,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178509000,'null',NULL,NULL,0,'prunery','2045b8d5-5377-47b9-a610-53f24a298b17',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('a8fd35a1-ed28-4a04-bbfc-d7098375f7ef','SUCCESS','run_task',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178509000,1798178510000,'1',NULL,NULL,NULL,1,'cpu-5faa0a96bd49',NULL,NULL,NULL,1798178509000,NULL,2,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178510000,'null',NULL,NULL,0,'prunery','bf6429e4-7204-4758-9271-aba5be4993fa',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('2773f37f-86e9-4f1d-ab01-417d197be470','SUCCESS','run_task',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178510000,1798178511000,'1',NULL,NULL,NULL,1,'cpu-5faa0a96bd49',NULL,NULL,NULL,1798178510000,NULL,2,NULL,NULL,NULL,NULL,'portable_json',NULL,0,0,1798178511000,'null',NULL,NULL,0,'prunery','184415bf-2430-4712-b8f4-afd76fc698b8',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "workflow_status" VALUES('01771e8a-66e4-42d7-ae8e-07d082f72c07','PENDING','run_task',NULL,NULL,NULL,NULL,NULL,NULL,'1manwn1rmtdt83r4',1798178511000,1798178511000,'1',NULL,NULL,NULL,1,'cpu-5faa0a96bd49',NULL,NULL,NULL,1798178511000,NULL,2,NULL,NULL,'042ade18-d096-4283-bd76-364e02818edf',NULL,'portable_json',NULL,0,0,NULL,'null',NULL,NULL,0,'prunery','8a81cff5-a688-45a4-806e-b00521edeb16',NULL,NULL,NULL,NULL,NULL);
CREATE INDEX ix_files_expires_at ON files (expires_at);
CREATE INDEX ix_files_owner_id ON files (owner_id);
CREATE INDEX ix_files_sha256 ON files (sha256);
CREATE INDEX ix_uploads_kind_id ON uploads (kind, id);
CREATE INDEX ix_jobs_dataset_id ON jobs (dataset_id);
CREATE INDEX ix_jobs_model_id ON jobs (model_id);
CREATE INDEX ix_jobs_status_id ON jobs (status, id);
CREATE INDEX ix_jobs_test_id ON jobs (test_id);
CREATE INDEX ix_jobs_validation_id ON jobs (validation_id);
CREATE UNIQUE INDEX ix_tasks_job_id_run ON tasks (job_id, run);
CREATE INDEX ix_tasks_job_id_trial ON tasks (job_id, trial);
CREATE INDEX ix_tasks_status ON tasks (status);
CREATE INDEX ix_tasks_upload_id ON tasks (upload_id);
CREATE INDEX ix_trials_job_id_revision ON trials (job_id, revision);
CREATE INDEX workflow_status_created_at_index ON workflow_status (created_at);
CREATE INDEX idx_workflow_topic ON notifications (destination_uuid, topic);
CREATE INDEX "idx_workflow_status_delayed" ON "workflow_status" ("delay_until_epoch_ms") WHERE status = 'DELAYED';
CREATE INDEX "idx_workflow_status_forked_from" ON "workflow_status" ("forked_from") WHERE "forked_from" IS NOT NULL;
CREATE INDEX "idx_workflow_status_parent_workflow_id" ON "workflow_status" ("parent_workflow_id") WHERE "parent_workflow_id" IS NOT NULL;
CREATE UNIQUE INDEX "uq_workflow_status_dedup_id" ON "workflow_status" ("queue_name", "deduplication_id") WHERE "deduplication_id" IS NOT NULL;
CREATE INDEX "idx_workflow_status_pending" ON "workflow_status" ("created_at") WHERE "status" = 'PENDING';
CREATE INDEX "idx_workflow_status_failed" ON "workflow_status" ("status", "created_at") WHERE "status" IN ('ERROR', 'CANCELLED', 'MAX_RECOVERY_ATTEMPTS_EXCEEDED');
CREATE INDEX "idx_workflow_status_rate_limited" ON "workflow_status" ("queue_name", "started_at_epoch_ms") WHERE "rate_limited" = TRUE;
CREATE INDEX "idx_workflow_status_completed_at" ON "workflow_status" ("completed_at") WHERE "completed_at" IS NOT NULL;
CREATE INDEX "idx_workflow_status_started_at" ON "workflow_status" ("started_at_epoch_ms") WHERE "started_at_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_workflow_status_schedule_name" ON "workflow_status" ("schedule_name") WHERE "schedule_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_owner_version"
    ON application_versions ("application_name", "version_name")
    WHERE "application_name" IS NOT NULL;
CREATE UNIQUE INDEX "uq_application_versions_unclaimed_version"
    ON application_versions ("version_name")
    WHERE "application_name" IS NULL;
CREATE INDEX idx_workflow_input_retention
    ON workflow_input (retention_timestamp);
CREATE INDEX idx_workflow_output_retention
    ON workflow_output (retention_timestamp);
CREATE INDEX idx_operation_outputs_retention
    ON operation_outputs (retention_timestamp);
CREATE INDEX "idx_workflow_status_in_flight_v2" ON "workflow_status" ("queue_name", "status", "priority", "created_at", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING');
CREATE INDEX "idx_workflow_status_partition_dequeue_v3" ON "workflow_status" ("queue_name", "status", "queue_partition_key", "priority", "created_at", "workflow_uuid", "application_name") WHERE "status" IN ('ENQUEUED', 'PENDING') AND "queue_partition_key" IS NOT NULL;
CREATE INDEX "idx_operation_outputs_completed_at_function_name_v2" ON "operation_outputs" ("completed_at_epoch_ms", "function_name", "application_name");
CREATE INDEX "idx_application_versions_timestamp" ON "application_versions" ("version_timestamp" DESC);
CREATE INDEX "idx_application_versions_owner_timestamp" ON "application_versions" ("application_name", "version_timestamp" DESC);
CREATE INDEX "idx_workflow_status_suspended" ON "workflow_status" ("delay_until_epoch_ms") WHERE "status" = 'SUSPENDED';
CREATE INDEX "idx_workflow_status_deadline_v2" ON "workflow_status" ("workflow_deadline_epoch_ms") WHERE "status" IN ('ENQUEUED', 'PENDING', 'DELAYED', 'SUSPENDED') AND "workflow_deadline_epoch_ms" IS NOT NULL;
CREATE INDEX "idx_external_objects_store_created_at" ON "external_objects" ("store_id", "created_at");
CREATE INDEX "idx_workflow_status_archive_pending" ON "workflow_status" ("application_name", "completed_at", "workflow_uuid") WHERE "archive_pending" IS TRUE;
CREATE INDEX "idx_workflow_status_object" ON "workflow_status" ("object_name", "created_at", "application_name") WHERE "object_name" IS NOT NULL;
CREATE INDEX "idx_workflow_status_object_id" ON "workflow_status" ("object_id", "created_at", "application_name") WHERE "object_id" IS NOT NULL;
COMMIT;
