INSERT INTO pgmill.intent_renewals (id, seq, renewed_at) VALUES
	('running', 5, '2027-01-02 17:14:55.746259+00');
INSERT INTO pgmill.intents (seq, recorded_at, due_at, claimed_at, handed_over_at, kept_at, attempts, conflicts, passes, heavy, has_turn, id, state, topic, aggregate_id, last_failure, metadata, payload, lapsed, taken_by) OVERRIDING SYSTEM VALUE VALUES
	(4, '2027-01-02 17:14:45.35503+00', NULL, NULL, NULL, NULL, 1, 0, 0, false, false, 'behind-retrying', 'pending', 'ship', 'c', NULL, '{"messageId": "behind-retrying", "aggregateId": "c"}', '\x00ff626568696e642d7265747279696e67', NULL, NULL),
	(6, '2027-01-02 17:14:45.356214+00', NULL, NULL, NULL, NULL, 1, 0, 0, false, false, 'behind-running', 'pending', 'ship', 'd', NULL, '{"messageId": "behind-running", "aggregateId": "d"}', '\x00ff626568696e642d72756e6e696e67', NULL, NULL),
	(5, '2027-01-02 17:14:45.356176+00', '2027-01-02 17:15:15.363875+00', '2027-01-02 17:14:45.364697+00', '2027-01-02 17:14:45.383235+00', NULL, 1, 0, 0, false, true, 'running', 'running', 'ship', 'd', NULL, '{"messageId": "running", "aggregateId": "d"}', '\x00ff72756e6e696e67', NULL, 1133508346033894494),
	(2, '2027-01-02 17:14:45.354875+00', NULL, '2027-01-02 17:14:45.364667+00', '2027-01-02 17:14:45.462571+00', '2027-01-02 17:14:45.4932+00', 1, 0, 0, false, false, 'kept', 'kept', 'ship', 'b', 'no such order', '{"messageId": "kept", "aggregateId": "b"}', '\x00ff6b657074', NULL, 5808015135231728966),
	(3, '2027-01-02 17:14:45.355007+00', '2027-01-02 18:08:45.870628+00', '2027-01-02 17:14:45.364683+00', '2027-01-02 17:14:45.48611+00', NULL, 1, 0, 0, false, true, 'retrying', 'retrying', 'ship', 'c', 'out of stock', '{"messageId": "retrying", "aggregateId": "c"}', '\x00ff7265747279696e67', NULL, 7678349641290600578),
	(7, '2027-01-02 17:14:57.622174+00', '2027-01-02 17:15:27.642796+00', '2027-01-02 17:14:57.648181+00', '2027-01-02 17:14:57.648181+00', NULL, 1, 0, 0, false, true, 'handed-over', 'handed_over', 'ship', 'e', NULL, '{"messageId": "handed-over", "aggregateId": "e"}', '\x00ff68616e6465642d6f766572', NULL, NULL),
	(8, '2027-01-02 17:14:58.692462+00', '2027-01-02 17:14:58.692462+00', NULL, NULL, NULL, 1, 0, 0, false, false, 'pending', 'pending', 'ship', 'f', NULL, '{"messageId": "pending", "aggregateId": "f"}', '\x00ff70656e64696e67', NULL, NULL),
	(9, '2027-01-02 17:14:58.692646+00', NULL, NULL, NULL, NULL, 1, 0, 0, false, false, 'behind-pending', 'pending', 'ship', 'f', NULL, '{"messageId": "behind-pending", "aggregateId": "f"}', '\x00ff626568696e642d70656e64696e67', NULL, NULL),
	(10, '2027-01-02 17:14:58.692672+00', '2027-01-02 17:14:58.692672+00', NULL, NULL, NULL, 1, 0, 0, true, false, 'heavy', 'pending', 'ship', 'a', NULL, '{"messageId": "heavy", "aggregateId": "a"}', '\x00ff6865617679', NULL, NULL);
INSERT INTO public.effects (n, consumer, id) OVERRIDING SYSTEM VALUE VALUES
	(1, 'ship', 'done');
SELECT pg_catalog.setval('pgmill.intents_seq_seq', 10, true);
SELECT pg_catalog.setval('public.effects_n_seq', 1, true);
