CREATE TABLE users (id bigint PRIMARY KEY, name text NOT NULL);
CREATE TABLE projects (id bigint PRIMARY KEY, name text NOT NULL);

-- A group's members belong to all of its subgroups too.
CREATE TABLE groups (id bigint PRIMARY KEY, name text NOT NULL, parent_id bigint REFERENCES groups);
CREATE INDEX ON groups (parent_id);

-- Levels: 10 reads, 30 writes, 50 owns.
CREATE TABLE members (
    user_id bigint REFERENCES users ON DELETE CASCADE,
    group_id bigint REFERENCES groups,
    level int NOT NULL,
    PRIMARY KEY (user_id, group_id)
);
CREATE INDEX ON members (group_id);

-- A project is shared with a group up to a level.
CREATE TABLE shares (
    project_id bigint REFERENCES projects ON DELETE CASCADE,
    group_id bigint REFERENCES groups,
    max_level int NOT NULL,
    PRIMARY KEY (project_id, group_id)
);
CREATE INDEX ON shares (group_id);

-- The derived table. Each column that is marked by itself leads an index.
CREATE TABLE project_access (
    user_id bigint,
    project_id bigint,
    level int NOT NULL,
    PRIMARY KEY (user_id, project_id)
);
CREATE INDEX ON project_access (project_id);
