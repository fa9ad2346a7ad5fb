<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="5" failures="1" disabled="1" errors="0" time="0" timestamp="2026-12-25T21:57:19.810" name="AllTests">
  <testsuite name="Gemm" tests="4" failures="1" disabled="1" skipped="1" errors="0" time="0" timestamp="2026-12-25T21:57:19.810">
    <testcase name="Square" file="t.cc" line="2" status="run" result="completed" time="0" timestamp="2026-12-25T21:57:19.810" classname="Gemm">
      <properties>
        <property name="gflops" value="412"/>
      </properties>
    </testcase>
    <testcase name="Wrong" file="t.cc" line="3" status="run" result="completed" time="0" timestamp="2026-12-25T21:57:19.810" classname="Gemm">
      <failure message="t.cc:3&#x0A;Expected equality of these values:&#x0A;  1&#x0A;  2" type=""><![CDATA[t.cc:3
Expected equality of these values:
  1
  2]]></failure>
      <failure message="t.cc:3&#x0A;Expected equality of these values:&#x0A;  3&#x0A;  4" type=""><![CDATA[t.cc:3
Expected equality of these values:
  3
  4]]></failure>
    </testcase>
    <testcase name="DISABLED_Old" file="t.cc" line="4" status="notrun" result="suppressed" time="0" timestamp="1970-01-01T00:00:00.000" classname="Gemm" />
    <testcase name="Fp8" file="t.cc" line="5" status="run" result="skipped" time="0" timestamp="2026-12-25T21:57:19.810" classname="Gemm">
      <skipped message="t.cc:5&#x0A;needs sm90"><![CDATA[t.cc:5
needs sm90]]></skipped>
    </testcase>
  </testsuite>
  <testsuite name="Small/Sizes" tests="1" failures="0" disabled="0" skipped="0" errors="0" time="0" timestamp="2026-12-25T21:57:19.810">
    <testcase name="Fits/0" value_param="8" file="t.cc" line="7" status="run" result="completed" time="0" timestamp="2026-12-25T21:57:19.810" classname="Small/Sizes" />
  </testsuite>
</testsuites>
