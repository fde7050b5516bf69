package main

import (
	"errors"
	"strconv"
	"strings"
	"time"
)

// given is an argument that must not be empty, so that an unset shell variable
// cannot widen what a command acts on.
type given string

func (g *given) UnmarshalText(text []byte) error {
	if len(text) == 0 {
		return errors.New("is empty")
	}
	*g = given(text)
	return nil
}

// age is a positive duration, which may also be written in whole days.
type age time.Duration

func (a *age) UnmarshalText(text []byte) error {
	spelled := string(text)
	if number, ok := strings.CutSuffix(spelled, "d"); ok {
		if days, err := strconv.ParseUint(number, 10, 32); err == nil {
			spelled = strconv.FormatUint(24*days, 10) + "h"
		}
	}
	d, err := time.ParseDuration(spelled)
	if err != nil || d <= 0 {
		return errors.New("must be a duration above zero, such as 90s, 12h or 30d")
	}
	*a = age(d)
	return nil
}

// moment is a time, or a date in UTC, or an age that counts back from now.
type moment struct{ time.Time }

func (m *moment) UnmarshalText(text []byte) (err error) {
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if m.Time, err = time.Parse(layout, string(text)); err == nil {
			return nil
		}
	}
	var ago age
	if ago.UnmarshalText(text) != nil {
		return errors.New("must be a time such as 2027-01-02T15:04:05Z, a date, or an age such as 12h or 30d")
	}
	m.Time = time.Now().Add(-time.Duration(ago))
	return nil
}

func texts[T ~string](list []given) (converted []T) {
	for _, item := range list {
		converted = append(converted, T(item))
	}
	return converted
}
