-- The stamps of the claims that used an attempt because their lease ran out. A
-- holder that was only cut off gives its attempt back when it returns.
alter table {{schema}}.intents add column lapsed timestamptz[];
