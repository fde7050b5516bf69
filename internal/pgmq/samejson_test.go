package pgmq

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgmill/pgmill/internal/testenv"
)

func TestSameJSONAgreesWithPostgres(t *testing.T) {
	t.Parallel()
	texts := []string{
		`{}`, `[]`, `""`, `0`, `-0.0`, `0e5`, `100`, ` 1E+2 `, `1.00e2`, `-100`, `10`, `0.1`, `1e-1`, `"100"`, `true`, `false`, `null`,
		`12345678901234567890123`, `12345678901234567890124`, `"A"`, `"\u0041"`, `"\ud83d\ude00"`, `"😀"`, `"\"\\"`, `"\\\""`, `"\/\n"`, `"/\u000a"`,
		`[1,2]`, `[2,1]`, `[[1],2]`, `[[1,2]]`, `{"a":1,"b":2}`, "{\n\t\"b\" : 2 , \"\\u0061\":1}", `{"a":2,"b":1}`, `{"a":2,"b":2,"a":1}`,
		`{"a":{"b":2},"c":[{}]}`, `{"a":{},"b":2,"c":[{}]}`, `{"a":null}`, `["a",null]`,
	}
	var exact, stored string
	var same bool
	rows, err := testenv.Pool(t).Query(t.Context(), `select a, b::jsonb::text, a::jsonb = b::jsonb from unnest($1::text[]) a, unnest($1::text[]) b`, texts)
	require.NoError(t, err)
	for rows.Next() {
		require.NoError(t, rows.Scan(&exact, &stored, &same))
		assert.Equal(t, same, sameJSON(exact, []byte(stored)), "%s and %s", exact, stored)
	}
	require.NoError(t, rows.Err())
	assert.False(t, sameJSON(`{"a":`, []byte(`{}`)))
	assert.False(t, sameJSON(`{}`, nil))
}
