<?xml version="1.0" encoding="UTF-8"?>
<testsuite xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance" xsi:noNamespaceSchemaLocation="https://maven.apache.org/surefire/maven-surefire-plugin/xsd/surefire-test-report.xsd" name="org.example.GemmTest" time="0.674" tests="8" errors="2" skipped="1" failures="3">
  <properties>
  </properties>
  <testcase name="broken" classname="org.example.GemmTest" time="0.032">
    <error message="no device" type="java.lang.IllegalStateException">java.lang.IllegalStateException: no device
</error>
    <rerunError message="no device" type="java.lang.IllegalStateException">
      <stackTrace>java.lang.IllegalStateException: no device
</stackTrace>
    </rerunError>
  </testcase>
  <testcase name="square" classname="org.example.GemmTest" time="0.003"/>
  <testcase name="old" classname="org.example.GemmTest" time="0">
    <skipped message="old"/>
  </testcase>
  <testcase name="flaky" classname="org.example.GemmTest" time="0.106">
    <flakyFailure message="not yet" type="java.lang.AssertionError">
      <stackTrace>java.lang.AssertionError: not yet
</stackTrace>
    </flakyFailure>
  </testcase>
  <testcase name="wrong" classname="org.example.GemmTest" time="0">
    <failure message="expected:&lt;1&gt; but was:&lt;2&gt;" type="java.lang.AssertionError"><![CDATA[java.lang.AssertionError: expected:<1> but was:<2>
]]></failure>
    <rerunFailure message="expected:&lt;1&gt; but was:&lt;2&gt;" type="java.lang.AssertionError">
      <stackTrace><![CDATA[java.lang.AssertionError: expected:<1> but was:<2>
]]></stackTrace>
    </rerunFailure>
  </testcase>
</testsuite>
