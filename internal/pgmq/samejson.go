package pgmq

import (
	"bytes"
	"cmp"
	"hash/maphash"
	"slices"
	"strconv"

	"github.com/tidwall/gjson"
)

// sameJSON reports whether exact is a text that jsonb turns into stored. It runs
// for each delivery, so it compares digests and builds no values.
func sameJSON(exact string, stored []byte) bool {
	if !gjson.ValidBytes(stored) || !fitsJSONB(exact) {
		return false
	}
	a, b := digester{text: []byte(exact)}, digester{text: stored}
	return a.value() == b.value()
}

var seed = maphash.MakeSeed()

// digester hashes valid JSON, without what jsonb does not keep: white space, the
// order of keys, all but the last of equal keys, and how a string or number is spelt.
type digester struct {
	text    []byte
	members []member // Of the objects that are open.
}

type member struct{ key, value uint64 }

func mix(a, b uint64) uint64 { return maphash.Comparable(seed, member{a, b}) }

// next skips to the next value or closing bracket, and returns its first byte.
func (d *digester) next() byte {
	for d.text[0] <= ' ' || d.text[0] == ',' || d.text[0] == ':' {
		d.text = d.text[1:]
	}
	return d.text[0]
}

func (d *digester) take(n int) (token []byte) {
	token, d.text = d.text[:n], d.text[n:]
	return token
}

func (d *digester) value() uint64 {
	first := d.next()
	switch first {
	case '{':
		return d.object()
	case '[':
		sum := uint64(first)
		for d.take(1); d.next() != ']'; {
			sum = mix(sum, d.value())
		}
		d.take(1)
		return sum
	case '"':
		return mix('"', d.string())
	}
	end := bytes.IndexAny(d.text, ",]} \t\r\n")
	if end < 0 {
		end = len(d.text)
	}
	if token := d.take(end); first == '-' || isDigit(first) {
		return number(token)
	}
	return uint64(first)
}

func (d *digester) object() uint64 {
	start := len(d.members)
	for d.take(1); d.next() != '}'; {
		m := member{d.value(), d.value()}
		d.members = append(d.members, m)
	}
	d.take(1)
	own, sum := d.members[start:], uint64('{')
	slices.SortStableFunc(own, func(a, b member) int { return cmp.Compare(a.key, b.key) })
	for i, m := range own {
		if i+1 == len(own) || own[i+1].key != m.key {
			sum = mix(sum, mix(m.key, m.value))
		}
	}
	d.members = d.members[:start]
	return sum
}

func (d *digester) string() uint64 {
	end := 1 + bytes.IndexByte(d.text[1:], '"')
	if bytes.IndexByte(d.text[:end], '\\') < 0 {
		return maphash.Bytes(seed, d.take(end + 1)[1:end])
	}
	for end = 1; d.text[end] != '"'; end++ {
		if d.text[end] == '\\' {
			end++
		}
	}
	return maphash.String(seed, gjson.ParseBytes(d.take(end+1)).Str)
}

// number hashes the sign, the significant digits and the power of ten.
func number(token []byte) uint64 {
	power := 0
	if e := bytes.IndexAny(token, "eE"); e >= 0 {
		power, _ = strconv.Atoi(string(token[e+1:])) // fitsJSONB has bounded it.
		token = token[:e]
	}
	token, negative := bytes.CutPrefix(token, []byte("-"))
	if whole, fraction, ok := bytes.Cut(token, []byte(".")); ok {
		token, power = slices.Concat(whole, fraction), power-len(fraction)
	}
	token = bytes.TrimLeft(token, "0")
	digits := bytes.TrimRight(token, "0")
	if len(digits) == 0 {
		return '0'
	}
	return maphash.Comparable(seed, struct {
		digits   uint64
		power    int
		negative bool
	}{maphash.Bytes(seed, digits), power + len(token) - len(digits), negative})
}
