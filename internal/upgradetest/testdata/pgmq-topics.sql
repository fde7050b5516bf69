SELECT pgmq.create('upgrade-shop');
CREATE INDEX "pgmill_dead_upgrade-shop" ON pgmq."a_upgrade-shop" (msg_id) WHERE headers ->> 'pgmill-reason' IS NOT NULL;
SELECT pgmq.create('upgrade-billing');
CREATE INDEX "pgmill_dead_upgrade-billing" ON pgmq."a_upgrade-billing" (msg_id) WHERE headers ->> 'pgmill-reason' IS NOT NULL;
SELECT pgmq.create('unrouted');
CREATE INDEX "pgmill_dead_unrouted" ON pgmq."a_unrouted" (msg_id) WHERE headers ->> 'pgmill-reason' IS NOT NULL;
INSERT INTO pgmill.inbox (consumer, message_id, applied_at) VALUES
	('mail', 'done', '2027-01-02 17:14:46.910082+00'),
	('book', 'done', '2027-01-02 17:14:46.929488+00'),
	('mail', 'dead', '2027-01-02 17:14:47.281451+00'),
	('mail', 'retrying', '2027-01-02 17:14:47.60479+00'),
	('mail', 'parked', '2027-01-02 17:14:47.75995+00'),
	('book', 'parked', '2027-01-02 17:14:47.760238+00'),
	('book', 'behind-parked', '2027-01-02 17:14:47.78794+00'),
	('mail', 'behind-parked', '2027-01-02 17:14:47.788197+00'),
	('book', 'refused', '2027-01-02 17:14:47.855504+00'),
	('mail', 'refused', '2027-01-02 17:14:47.855765+00'),
	('mail', 'running', '2027-01-02 17:14:49.098067+00');
INSERT INTO pgmill.outbox (id, created_at, due_at, topic, headers, payload, progress) OVERRIDING SYSTEM VALUE VALUES
	(5, '2027-01-02 17:14:47.689036+00', NULL, 'upgrade.placed', '{"messageId": "parked", "aggregateId": "d"}', '\x00ff7061726b6564', '{"audit": {"due": "infinity", "error": "audit refuses it", "claims": 2, "parked": "2027-01-02T17:14:47.750556+00:00", "attempts": 1, "failures": 1, "confirmed": 3}, "default": {"done": true, "claims": 1}}'),
	(6, '2027-01-02 17:14:47.689036+00', NULL, 'upgrade.placed', '{"messageId": "behind-parked", "aggregateId": "d"}', '\x00ff626568696e642d7061726b6564', '{"audit": {"due": "2027-01-02T17:14:47.751129+00:00", "claims": 2}, "default": {"done": true, "claims": 1}}'),
	(7, '2027-01-02 17:14:47.819052+00', NULL, 'upgrade.placed', '{"messageId": "refused", "aggregateId": "e"}', '\x00ff72656675736564', '{"audit": {"due": "2027-01-02T17:14:52.263545+00:00", "error": "audit is busy", "claims": 2, "failures": 1}, "default": {"done": true, "claims": 1}}'),
	(10, '2027-01-02 17:14:51.431735+00', NULL, 'upgrade.placed', '{"messageId": "unsent", "aggregateId": "a"}', '\x00ff756e73656e74', NULL),
	(11, '2027-01-02 17:14:51.431735+00', '2027-01-02 18:14:51+00', 'upgrade.placed', '{"messageId": "delayed", "aggregateId": "h", "_watermill_delayed_for": "1h0m0s", "_watermill_delayed_until": "2027-01-02T18:14:51Z"}', '\x00ff64656c61796564', NULL);
INSERT INTO pgmq."a_upgrade-shop" (msg_id, read_ct, enqueued_at, last_read_at, archived_at, vt, message, headers) VALUES
	(1, 1, '2027-01-02 17:14:46.448077+00', '2027-01-02 17:14:46.882954+00', '2027-01-02 17:14:46.990559+00', '2027-01-02 17:15:16.883451+00', '"AP9kb25l"', '{"messageId": "done", "aggregateId": "a", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(2, 1, '2027-01-02 17:14:47.164111+00', '2027-01-02 17:14:47.264274+00', '2027-01-02 17:14:47.325264+00', '2027-01-02 17:15:17.264755+00', '"AP9kZWFk"', '{"messageId": "dead", "pgmill-id": "dead", "aggregateId": "b", "pgmill-topic": "upgrade.placed", "pgmill-reason": "no such order", "pgmill-settled": "1", "pgmill-attempts": "1", "pgmill-encoding": "base64"}'),
	(5, 1, '2027-01-02 17:14:47.721021+00', '2027-01-02 17:14:47.747543+00', '2027-01-02 17:14:47.769828+00', '2027-01-02 17:15:17.747968+00', '"AP9wYXJrZWQ="', '{"messageId": "parked", "aggregateId": "d", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(6, 1, '2027-01-02 17:14:47.721021+00', '2027-01-02 17:14:47.771396+00', '2027-01-02 17:14:47.798543+00', '2027-01-02 17:15:17.77159+00', '"AP9iZWhpbmQtcGFya2Vk"', '{"messageId": "behind-parked", "aggregateId": "d", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(7, 1, '2027-01-02 17:14:47.830367+00', '2027-01-02 17:14:47.84586+00', '2027-01-02 17:14:47.882437+00', '2027-01-02 17:15:17.846088+00', '"AP9yZWZ1c2Vk"', '{"messageId": "refused", "aggregateId": "e", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}');
INSERT INTO pgmq.q_unrouted (msg_id, read_ct, enqueued_at, last_read_at, vt, message, headers) OVERRIDING SYSTEM VALUE VALUES
	(1, 0, '2027-01-02 17:14:47.948299+00', NULL, '2027-01-02 17:14:47.948299+00', '"AP91bnJvdXRlZA=="', '{"messageId": "unrouted", "aggregateId": "u", "pgmill-topic": "upgrade.returned", "pgmill-encoding": "base64", "pgmill-routing-key": "upgrade.returned"}');
INSERT INTO pgmq."q_upgrade-billing" (msg_id, read_ct, enqueued_at, last_read_at, vt, message, headers) OVERRIDING SYSTEM VALUE VALUES
	(1, 0, '2027-01-02 17:14:46.448077+00', NULL, '2027-01-02 17:14:46.448077+00', '"AP9kb25l"', '{"messageId": "done", "aggregateId": "a", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(2, 0, '2027-01-02 17:14:47.164111+00', NULL, '2027-01-02 17:14:47.164111+00', '"AP9kZWFk"', '{"messageId": "dead", "aggregateId": "b", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(3, 0, '2027-01-02 17:14:47.391867+00', NULL, '2027-01-02 17:14:47.391867+00', '"AP9yZXRyeWluZw=="', '{"messageId": "retrying", "aggregateId": "c", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(4, 0, '2027-01-02 17:14:47.391867+00', NULL, '2027-01-02 17:14:47.391867+00', '"AP9iZWhpbmQtcmV0cnlpbmc="', '{"messageId": "behind-retrying", "aggregateId": "c", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(5, 0, '2027-01-02 17:14:47.721021+00', NULL, '2027-01-02 17:14:47.721021+00', '"AP9wYXJrZWQ="', '{"messageId": "parked", "aggregateId": "d", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(6, 0, '2027-01-02 17:14:47.721021+00', NULL, '2027-01-02 17:14:47.721021+00', '"AP9iZWhpbmQtcGFya2Vk"', '{"messageId": "behind-parked", "aggregateId": "d", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(7, 0, '2027-01-02 17:14:47.830367+00', NULL, '2027-01-02 17:14:47.830367+00', '"AP9yZWZ1c2Vk"', '{"messageId": "refused", "aggregateId": "e", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(8, 0, '2027-01-02 17:14:49.071568+00', NULL, '2027-01-02 17:14:49.071568+00', '"AP9ydW5uaW5n"', '{"messageId": "running", "aggregateId": "f", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(9, 0, '2027-01-02 17:14:51.404328+00', NULL, '2027-01-02 17:14:51.404328+00', '"AP93YWl0aW5n"', '{"messageId": "waiting", "aggregateId": "a", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(10, 0, '2027-01-02 17:14:51.404328+00', NULL, '2027-01-02 17:14:51.404328+00', '{"total": 12}', '{"messageId": "waiting-json", "aggregateId": "j", "contentType": "application/json", "pgmill-topic": "upgrade.placed"}'),
	(11, 0, '2027-01-02 17:14:51.404328+00', NULL, '2027-01-02 17:14:51.404328+00', '"AP9kb25l"', '{"messageId": "done", "aggregateId": "a", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(12, 0, '2027-01-02 17:14:51.425201+00', NULL, '2027-01-02 18:14:51+00', '"AP9kZWxheWVkLWluLXF1ZXVl"', '{"messageId": "delayed-in-queue", "aggregateId": "g", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64", "_watermill_delayed_for": "1h0m0s", "_watermill_delayed_until": "2027-01-02T18:14:51Z"}');
INSERT INTO pgmq."q_upgrade-shop" (msg_id, read_ct, enqueued_at, last_read_at, vt, message, headers) OVERRIDING SYSTEM VALUE VALUES
	(4, 0, '2027-01-02 17:14:47.391867+00', NULL, '2027-01-02 17:14:47.391867+00', '"AP9iZWhpbmQtcmV0cnlpbmc="', '{"messageId": "behind-retrying", "aggregateId": "c", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(3, 1, '2027-01-02 17:14:47.391867+00', '2027-01-02 17:14:47.57324+00', '2027-01-02 18:18:12.280787+00', '"AP9yZXRyeWluZw=="', '{"messageId": "retrying", "aggregateId": "c", "pgmill-topic": "upgrade.placed", "pgmill-settled": "1", "pgmill-attempts": "1", "pgmill-encoding": "base64"}'),
	(8, 1, '2027-01-02 17:14:49.071568+00', '2027-01-02 17:14:49.09392+00', '2027-01-02 17:15:19.094013+00', '"AP9ydW5uaW5n"', '{"messageId": "running", "aggregateId": "f", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(9, 0, '2027-01-02 17:14:51.404328+00', NULL, '2027-01-02 17:14:51.404328+00', '"AP93YWl0aW5n"', '{"messageId": "waiting", "aggregateId": "a", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(10, 0, '2027-01-02 17:14:51.404328+00', NULL, '2027-01-02 17:14:51.404328+00', '{"total": 12}', '{"messageId": "waiting-json", "aggregateId": "j", "contentType": "application/json", "pgmill-topic": "upgrade.placed"}'),
	(11, 0, '2027-01-02 17:14:51.404328+00', NULL, '2027-01-02 17:14:51.404328+00', '"AP9kb25l"', '{"messageId": "done", "aggregateId": "a", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64"}'),
	(12, 0, '2027-01-02 17:14:51.425201+00', NULL, '2027-01-02 18:14:51+00', '"AP9kZWxheWVkLWluLXF1ZXVl"', '{"messageId": "delayed-in-queue", "aggregateId": "g", "pgmill-topic": "upgrade.placed", "pgmill-encoding": "base64", "_watermill_delayed_for": "1h0m0s", "_watermill_delayed_until": "2027-01-02T18:14:51Z"}');
INSERT INTO pgmq.topic_bindings (pattern, queue_name, bound_at) VALUES
	('upgrade.placed', 'upgrade-billing', '2027-01-02 17:14:45.650052+00'),
	('upgrade.placed', 'upgrade-shop', '2027-01-02 17:14:46.126494+00');
INSERT INTO public.effects (n, consumer, id) OVERRIDING SYSTEM VALUE VALUES
	(1, 'audit', 'done'),
	(2, 'mail', 'done'),
	(3, 'book', 'done'),
	(4, 'audit', 'dead'),
	(5, 'mail', 'dead'),
	(6, 'audit', 'retrying'),
	(7, 'audit', 'behind-retrying'),
	(8, 'mail', 'retrying'),
	(9, 'book', 'parked'),
	(10, 'mail', 'parked'),
	(11, 'mail', 'behind-parked'),
	(12, 'book', 'behind-parked'),
	(13, 'mail', 'refused'),
	(14, 'book', 'refused'),
	(15, 'audit', 'unrouted'),
	(16, 'audit', 'running'),
	(17, 'mail', 'running');
SELECT pg_catalog.setval('pgmill.outbox_id_seq', 11, true);
SELECT pg_catalog.setval('pgmq.q_unrouted_msg_id_seq', 1, true);
SELECT pg_catalog.setval('pgmq."q_upgrade-billing_msg_id_seq"', 12, true);
SELECT pg_catalog.setval('pgmq."q_upgrade-shop_msg_id_seq"', 12, true);
SELECT pg_catalog.setval('public.effects_n_seq', 17, true);
