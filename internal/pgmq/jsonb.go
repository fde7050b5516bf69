package pgmq

import (
	"strconv"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/tidwall/gjson"
)

const (
	// Postgres parses by recursion, within a 2 MB stack by default.
	maxDepth = 2000
	// numeric holds 16,383 digits after the point.
	maxDigits = 16000
	// Postgres builds a container in one allocation, and stores at most 256 MB of it.
	maxValues = 1 << 23
)

// fitsJSONB reports whether jsonb accepts payload and gives it back at about
// its size. Postgres must not be the one to find out, since its refusal would
// abort the caller's transaction.
func fitsJSONB(payload string) bool {
	// jsonb writes exponents out in full.
	depth, values, zeros := 0, 0, 4096+4*len(payload)
	for i := 0; i < len(payload); i++ {
		switch c := payload[i]; {
		case c == '"':
			if i = stringEnd(payload, i+1); i < 0 {
				return false
			}
		case c == '[' || c == '{':
			values++
			if depth++; depth > maxDepth {
				return false
			}
		case c == ',':
			values++
		case c == ']' || c == '}':
			depth--
		case isDigit(c):
			end, exponent := numberEnd(payload, i)
			if zeros -= exponent; zeros < 0 || end-i+exponent > maxDigits {
				return false
			}
			i = end - 1
		}
	}
	return values <= maxValues && utf8.ValidString(payload) && gjson.Valid(payload)
}

func isDigit(c byte) bool { return '0' <= c && c <= '9' }

// stringEnd returns the index of the closing quote, or -1 if there is none or
// the string has an escape that jsonb refuses: NUL, or half a surrogate pair.
func stringEnd(s string, i int) int {
	for ; i < len(s); i++ {
		if s[i] == '"' {
			return i
		}
		if s[i] != '\\' {
			continue
		}
		switch r := escapedRune(s[i:]); {
		case r == 0:
			return -1
		case utf16.IsSurrogate(r):
			if utf16.DecodeRune(r, escapedRune(s[i+6:])) == utf8.RuneError {
				return -1
			}
			i += 6
		}
		i++
	}
	return -1
}

// escapedRune reads a leading \uXXXX, or returns -1.
func escapedRune(s string) rune {
	if len(s) < 6 || s[:2] != `\u` {
		return -1
	}
	r, err := strconv.ParseUint(s[2:6], 16, 16)
	if err != nil {
		return -1
	}
	return rune(r)
}

// numberEnd returns where the number at i ends, and the size of its exponent.
func numberEnd(s string, i int) (end, exponent int) {
	for i < len(s) && (isDigit(s[i]) || s[i] == '.') {
		i++
	}
	if i == len(s) || s[i] != 'e' && s[i] != 'E' {
		return i, 0
	}
	if i++; i < len(s) && (s[i] == '+' || s[i] == '-') {
		i++
	}
	for ; i < len(s) && isDigit(s[i]); i++ {
		exponent = min(10*exponent+int(s[i]-'0'), maxDigits)
	}
	return i, exponent
}
