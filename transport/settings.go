package transport

import (
	"errors"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"time"
	"unicode"
)

// setting is a field of Config that can be written in a file or a variable.
type setting struct {
	// key is its path, such as pgmq.subscriber.maxDeliveries.
	key   string
	value reflect.Value
}

var durationType = reflect.TypeFor[time.Duration]()

// settings lists the fields under c, so that the packages' own Config structs
// are the only definition of them. Functions and interfaces are left to code.
func (c *Config) settings() []setting { return settingsOf("", reflect.ValueOf(c).Elem()) }

func settingsOf(prefix string, section reflect.Value) (all []setting) {
	for field, value := range section.Fields() {
		if !field.IsExported() {
			continue
		}
		key := prefix + lowerCamel(field.Name)
		switch kind := value.Kind(); {
		case kind == reflect.Struct:
			all = append(all, settingsOf(key+".", value)...)
		case kind == reflect.String, kind == reflect.Bool, value.CanInt(), value.Type() == reflect.TypeFor[[]string]():
			all = append(all, setting{key, value})
		}
	}
	return all
}

// lowerCamel turns MaxDeliveries into maxDeliveries, and URL into url.
func lowerCamel(name string) string {
	if name == strings.ToUpper(name) {
		return strings.ToLower(name)
	}
	return strings.ToLower(name[:1]) + name[1:]
}

const variablePrefix = "PGMILL_"

// variable returns the setting's environment variable.
func (s setting) variable() string {
	var name strings.Builder
	for _, r := range strings.ReplaceAll(s.key, ".", "_") {
		if unicode.IsUpper(r) {
			name.WriteByte('_')
		}
		name.WriteRune(unicode.ToUpper(r))
	}
	return variablePrefix + name.String()
}

var separators = strings.NewReplacer(".", "", "_", "", "-", "")

// fold maps every spelling of a key, and of its variable, to one.
func fold(key string) string { return strings.ToLower(separators.Replace(key)) }

// set parses text into the setting. Its errors never repeat the text, which may
// be a password in the wrong place.
func (s setting) set(text string) error {
	text = strings.TrimSpace(text)
	switch v := s.value; {
	case text == "":
		v.SetZero()
	case strings.Contains(text, "://") && v.Type() != reflect.TypeFor[Secret]():
		return errMisplacedURL
	case v.Kind() == reflect.String:
		v.SetString(text)
	case v.Kind() == reflect.Slice:
		return s.setList(strings.Split(text, ","))
	case v.Kind() == reflect.Bool:
		b, ok := booleans[strings.ToLower(text)]
		if !ok {
			return errors.New("must be true or false")
		}
		v.SetBool(b)
	case v.Type() == durationType:
		d, err := parseDuration(text)
		if err != nil || d < 0 {
			return errors.New("must be a duration such as 5s, 1h30m or 00:00:05, and not negative")
		}
		v.SetInt(int64(d))
	default:
		n, err := strconv.ParseInt(strings.TrimSuffix(text, ".0"), 10, v.Type().Bits())
		if err != nil || n < 0 {
			return errors.New("must be a whole number in plain digits, and not negative")
		}
		v.SetInt(n)
	}
	return nil
}

func (s setting) setList(items []string) error {
	for i := range items {
		if items[i] = strings.TrimSpace(items[i]); items[i] == "" {
			return errors.New("has an empty item")
		}
		if strings.Contains(items[i], "://") {
			return errMisplacedURL
		}
	}
	s.value.Set(reflect.ValueOf(items))
	return nil
}

// errMisplacedURL keeps a password away from checks that quote what they refuse.
var errMisplacedURL = errors.New("cannot be a URL")

var booleans = map[string]bool{"true": true, "yes": true, "on": true, "1": true, "false": false, "no": false, "off": false, "0": false}

// timeSpan is .NET's form, [days.]hh:mm:ss[.fraction].
var timeSpan = regexp.MustCompile(`^(?:(\d{1,5})\.)?([01]?\d|2[0-3]):([0-5]\d):([0-5]\d(?:\.\d+)?)$`)

func parseDuration(text string) (time.Duration, error) {
	m := timeSpan.FindStringSubmatch(text)
	if m == nil {
		return time.ParseDuration(text)
	}
	days, _ := strconv.Atoi(m[1]) // Zero when there are none.
	return time.ParseDuration(strconv.Itoa(24*days) + "h" + m[2] + "h" + m[3] + "m" + m[4] + "s")
}
